//! The one table of settings, behind the MCA parameters, the C API, the environment and docs/settings.md.

use super::LARGEST_FRAGMENT;

#[derive(Clone, Copy)]
pub enum Kind {
    Switch,
    Number {
        least: u64,
        most: u64,
    },
    Bytes {
        least: u64,
        most: u64,
    },
    Choice(&'static [&'static str]),
    /// Text that is parsed by the code that uses it. The string describes what is allowed.
    Text(&'static str),
}

pub struct Setting {
    pub name: &'static str,
    pub kind: Kind,
    pub default: &'static str,
    pub help: &'static str,
}

macro_rules! settings {
    ($($id:ident $name:literal = $default:literal, $kind:expr, $help:literal;)*) => {
        #[derive(Clone, Copy, PartialEq, Eq)]
        pub enum Key { $($id),* }
        pub const KEYS: [Key; TABLE.len()] = [$(Key::$id),*];
        pub const TABLE: &[Setting] = &[$(Setting { name: $name, kind: $kind, default: $default, help: $help }),*];
    };
}

const FRAGMENT: Kind = Kind::Bytes { least: 256, most: LARGEST_FRAGMENT as u64 };

const SHORT: Kind = Kind::Bytes { least: 0, most: 64 << 10 };
const EAGER: Kind = Kind::Bytes { least: 0, most: 16 << 20 };
const PORTS: Kind = Kind::Text("a list of adapter or adapter:port");
const NETWORKS: Kind = Kind::Text("a list of networks, such as 192.0.2.0/24");
const INTERFACES: Kind = Kind::Text("a list of interfaces or networks, such as eth0,192.0.2.0/24");
const MILLISECONDS: Kind = Kind::Number { least: 1, most: 86_400_000 };

settings! {
    Verbose "verbose" = "0", Kind::Number { least: 0, most: 100 },
        "1 prints the path to each peer; 2 also prints the counters at the end";
    Report "report" = "off", Kind::Switch, "At the end, print the line of JSON from which `ferrule run --report` makes its summary";
    Threads "threads" = "off", Kind::Switch,
        "Allow calls from several threads at once. MPI_THREAD_MULTIPLE turns it on";
    EagerLimit "eager_limit" = "32896", FRAGMENT,
        "Under the BTL, the largest message on one host, with its header, that is sent without waiting for its receive";
    MaxSendSize "max_send_size" = "65664", FRAGMENT,
        "The largest fragment, with its header, that the BTL or the C API sends";
    PipelineSize "pipeline_size" = "32800", FRAGMENT,
        "Under the BTL, the size of the fragments in which a longer message is sent on one host. It is at most max_send_size";
    SingleCopy "single_copy" = "on", Kind::Switch,
        "Let the kernel copy puts and gets straight between two processes, where it allows that";
    SingleCopyMin "single_copy_min" = "1k", Kind::Bytes { least: 1, most: 1 << 40 },
        "The smallest put or get that the kernel may copy straight between two processes";
    SingleCopySends "single_copy_sends" = "off", Kind::Switch,
        "On one host, let the receiver of a message above the eager limit fetch it from the sender's memory, instead of having it sent in fragments";
    TakeLines "take_lines" = "auto", Kind::Choice(&["auto", "on", "short", "off"]),
        "On one host, let a receiver write to each cache line that it has read, which lets the sender refill the line faster on some processors. With short, it does so only for messages of up to 8 KiB. auto means on for AMD's Zen 3 and Zen 4, short for Zen 5, and off elsewhere";
    SleepWhenIdle "sleep_when_idle" = "auto", Kind::Choice(&["auto", "on", "off"]),
        "Let a rank that waits in MPI sleep, so that it gives up its core. auto means on when the job has more ranks on the host than cores";
    LingerMs "linger_ms" = "10000", Kind::Number { least: 0, most: 86_400_000 },
        "How many milliseconds finalize waits for peers that have stopped taking queued data";
    TinyLimit "tiny_limit" = "40", Kind::Bytes { least: 0, most: 40 },
        "The largest tagged message that travels in one cache line with its header";
    ShortLimit "short_limit" = "16k", SHORT,
        "The largest tagged message that is sent as one fragment on one host";
    SendEagerLimit "send_eager_limit" = "128k", EAGER,
        "The largest tagged message that a blocking send on one host or over TCP sends without waiting for its receive";
    IsendEagerLimit "isend_eager_limit" = "128k", EAGER,
        "The largest tagged message that a non-blocking send on one host or over TCP sends without waiting for its receive";
    RdmaShortLimit "rdma_short_limit" = "12272", SHORT,
        "The largest tagged message that is sent as one fragment between hosts";
    RdmaSendEagerLimit "rdma_send_eager_limit" = "48k", EAGER,
        "The largest tagged message that a blocking send over RDMA sends without waiting for its receive";
    RdmaIsendEagerLimit "rdma_isend_eager_limit" = "12272", EAGER,
        "The largest tagged message that a non-blocking send over RDMA sends without waiting for its receive. It is low because the receiver can fetch a larger one while the sender computes";
    UnexpectedLimit "unexpected_limit" = "64m", Kind::Bytes { least: 0, most: 1 << 40 },
        "The most memory for tagged messages that arrive before their receive is posted. The default is exceeded if the job would otherwise hang, but a limit that you set never is";
    StagingWindow "staging_window" = "256k", Kind::Bytes { least: 4096, most: 64 << 20 },
        "The size of the host buffers through which device memory is copied";
    StagingDepth "staging_depth" = "4", Kind::Number { least: 1, most: 64 },
        "How many host buffers one message in device memory may use at a time";
    Dmabuf "dmabuf" = "on", Kind::Switch, "Let adapters reach device memory through a dma-buf, where they accept it";
    DmabufMin "dmabuf_min" = "4m", Kind::Bytes { least: 0, most: 1 << 40 },
        "The smallest message in device memory that an adapter fetches through a dma-buf. Registering the memory does not pay for short ones";
    DmabufMax "dmabuf_max" = "1024g", Kind::Bytes { least: 0, most: 1 << 40 },
        "The largest message in device memory that an adapter fetches through a dma-buf";
    Direct "direct" = "on", Kind::Switch,
        "Let MPI's sends and receives call the MTL directly, which is faster than passing through Open MPI's pml/cm";
    Collectives "collectives" = "on", Kind::Switch,
        "Under Open MPI, let ferrule carry out barrier, bcast, reduce, allreduce, allgather and alltoall through shared memory. It must be the same on all ranks";
    Windows "windows" = "on", Kind::Switch,
        "Under the MTL, let ferrule's own osc component serve one-sided windows. With off, they go to Open MPI's";
    Priority "priority" = "100", Kind::Number { least: 0, most: i32::MAX as u64 },
        "The MTL's priority when Open MPI chooses a PML and an MTL, where ob1 has 20 and UCX up to 51. Open MPI ranks BTLs by exclusivity instead";
    Exclusivity "exclusivity" = "65537", Kind::Number { least: 0, most: u32::MAX as u64 },
        "The BTL's rank among the BTLs that reach a peer, of which the highest carries the messages. vader and sm have 65536, and TCP has 100";
    Links "links" = "shm,rdma,tcp", Kind::Text("a list of shm, rdma and tcp"),
        "The links that may be used. Each peer gets the first of shared memory, RDMA and TCP that is listed and reaches it";
    TcpIfInclude "tcp_if_include" = "", INTERFACES,
        "Let other hosts reach this one by TCP only at these interfaces. Under Open MPI, the default is btl_tcp_if_include";
    TcpIfExclude "tcp_if_exclude" = "", INTERFACES,
        "Let other hosts reach this one by TCP at all interfaces but these. Under Open MPI, the default is btl_tcp_if_exclude";
    TcpPorts "tcp_ports" = "any", Kind::Text("any, or a range of ports such as 50000-50999"),
        "The TCP ports from which each rank takes one. Under Open MPI, the default follows btl_tcp_port_min_v4 and btl_tcp_port_range_v4";
    Rdma "rdma" = "on", Kind::Switch,
        "Use RDMA adapters for peers that do not share memory";
    Proxy "proxy" = "", Kind::Text("the path of a socket"),
        "Reach the adapters through the `ferrule proxy` daemon that listens on this socket";
    ProxyMode "proxy_mode" = "whole", Kind::Choice(&["whole", "bulk"]),
        "With whole, the proxy does everything and the rank opens no device. With bulk, the proxy only sends the rank's large fragments";
    RdmaEagerLimit "rdma_eager_limit" = "12k", FRAGMENT,
        "Under the BTL, the largest message between hosts, with its header, that is sent without waiting for its receive. If you set eager_limit and not this, eager_limit applies between hosts too";
    RdmaMaxSendSize "rdma_max_send_size" = "12k", FRAGMENT,
        "Under the BTL, the size of the fragments in which a longer message is sent between hosts. If you set pipeline_size and not this, pipeline_size applies between hosts too";
    Protocols "protocols" = "all", Kind::Text("all, or a list of infiniband, roce and iwarp"),
        "Use only ports that speak one of these protocols";
    MaxPorts "max_ports" = "16", Kind::Number { least: 1, most: 16 },
        "How many ports to use. Those nearest to the rank's cores are taken first";
    IfInclude "if_include" = "", PORTS,
        "Use only these ports";
    IfExclude "if_exclude" = "", PORTS,
        "Use all ports but these";
    IpaddrInclude "ipaddr_include" = "", NETWORKS,
        "On RoCE and iWARP, use only addresses in these networks";
    IpaddrExclude "ipaddr_exclude" = "", NETWORKS,
        "On RoCE and iWARP, use no address in these networks";
    GidIndex "gid_index" = "auto", Kind::Text("auto, or a number from 0 to 255"),
        "Use only this entry of each port's GID table. With auto, ferrule probes for an entry that reaches the peer";
    Mtu "mtu" = "auto", Kind::Text("auto, a power of two from 256 to 4096, or its code from 1 to 5"),
        "The largest MTU to use. A route takes the smallest of this, the MTUs of its two ports, and what its probe has got through";
    Pkey "pkey" = "0", Kind::Number { least: 0, most: 0xffff },
        "The partition key. With 0, ferrule takes the first key in each port's table that has full membership";
    ServiceLevel "service_level" = "0", Kind::Number { least: 0, most: 15 },
        "The InfiniBand service level";
    TrafficClass "traffic_class" = "auto", Kind::Text("auto, or a number from 0 to 255"),
        "The traffic class. On RoCE v2 and iWARP this is the IP type of service, which switches use to choose a lossless queue. On RoCE v2, auto means the class that is set in the driver or for rdma_cm, or else 106 (DSCP 26). Elsewhere it means 0";
    RelaxedOrdering "relaxed_ordering" = "auto", Kind::Choice(&["auto", "on", "off"]),
        "Let adapters reorder their writes over PCIe, to memory where only a completion shows that data has come. auto means on for AMD's Zen";
    IbTimeout "ib_timeout" = "auto", Kind::Text("auto, or a number from 1 to 31"),
        "An adapter waits 4.096 microseconds times 2 to this power for an acknowledgement. auto means 16 if the host has several ports, so that failover is quick, and 18 if it has one";
    IbRetryCount "ib_retry_count" = "6", Kind::Number { least: 0, most: 7 },
        "How often an adapter resends an unacknowledged packet before the connection counts as broken";
    ProbeMs "probe_ms" = "4000", MILLISECONDS,
        "How many milliseconds another host's ports have to answer a probe";
    ConnectTimeoutMs "connect_timeout_ms" = "30000", MILLISECONDS,
        "How many milliseconds a peer has to answer its first message";
    GraceMs "grace_ms" = "60000", MILLISECONDS,
        "For how many milliseconds a peer on another host, or in another network namespace, may be unreachable before it is reported lost";
    MaxRails "max_rails" = "4", Kind::Number { least: 1, most: 8 },
        "Over how many rails, which are pairs of ports, a large transfer is striped";
    MaxConnections "max_connections" = "192", Kind::Number { least: 0, most: 1 << 20 },
        "The most peers that have a reliable connection at a time, if memory and the adapter allow as many. The busiest get them, and the others are reached by datagrams";
    ReceiveQueues "receive_queues" = "S,12288,1536,1528,64,16",
        Kind::Text("queues such as P,128,64:S,64k,256"),
        "The sizes and counts of receive buffers. Each connection takes the full count (P), or draws on a pool as it needs to (S). Each queue in the list costs every connection a queue pair";
    MemoryBudget "memory_budget" = "32m", Kind::Bytes { least: 256 << 10, most: 1 << 40 },
        "The most memory that ferrule pins for its own buffers. It never takes more than a quarter of the memlock limit for them";
    MaxEagerRdma "max_eager_rdma" = "16", Kind::Number { least: 0, most: 1024 },
        "How many peers may write small messages straight into this rank's memory, each into a ring of its own";
    EagerRdmaThreshold "eager_rdma_threshold" = "16", Kind::Number { least: 1, most: 1 << 30 },
        "How many small messages a peer must send before it is offered an eager ring";
    MaxHwMsgSize "max_hw_msg_size" = "1g", Kind::Bytes { least: 4096, most: 1 << 31 },
        "Puts and gets are split at this size, or at the port's limit if that is lower";
    MaxReads "max_reads" = "16", Kind::Number { least: 1, most: 16 }, "How many gets, atomics and reads that end puts may be in flight on each rail";
    MaxInlineData "max_inline_data" = "128", Kind::Bytes { least: 0, most: 1024 },
        "The largest send that is copied into its work request, if the adapter allows as much";
    Coalesce "coalesce" = "on", Kind::Switch,
        "Combine small messages that are waiting for the same peer into one send, and over TCP those that are sent in a burst";
    ZeroCopy "zero_copy" = "on", Kind::Switch, "Let adapters read and write the application's memory. Otherwise all data is copied";
    AtomicDomain "atomic_domain" = "auto", Kind::Choice(&["auto", "cpu", "adapter"]),
        "Whether the processor or the adapter applies atomics to memory that is registered here. auto means the adapter if the host has one port and its adapter supports atomics";
    RegistrationCache "registration_cache" = "auto", Kind::Choice(&["auto", "userfaultfd", "hooks", "off"]),
        "How the registration cache learns that memory has been released. auto means userfaultfd if the kernel allows it, and otherwise Open MPI's memory hooks";
    RegistrationBudget "registration_budget" = "64g", Kind::Bytes { least: 0, most: 1 << 50 },
        "The most application memory that stays pinned for reuse while no operation needs it. A buffer counts once for each adapter that has it";
}

/// The settings that a site may need, which the reference lists first. The rest are for tuning.
pub const COMMON: [Key; 11] = [
    Key::Verbose,
    Key::Links,
    Key::IfInclude,
    Key::IfExclude,
    Key::IpaddrInclude,
    Key::GidIndex,
    Key::Pkey,
    Key::ServiceLevel,
    Key::TrafficClass,
    Key::RegistrationCache,
    Key::Proxy,
];
