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
    /// Whoever uses it parses it. This says what is allowed.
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
const MILLISECONDS: Kind = Kind::Number { least: 1, most: 86_400_000 };

settings! {
    Verbose "verbose" = "0", Kind::Number { least: 0, most: 100 },
        "1 prints the path to each peer; 2 also prints the counters at the end";
    Report "report" = "off", Kind::Switch, "At the end, print the line of JSON from which `ferrule run --report` makes its summary";
    Threads "threads" = "off", Kind::Switch,
        "Allow calls from several threads at once. MPI_THREAD_MULTIPLE turns it on";
    EagerLimit "eager_limit" = "32896", FRAGMENT,
        "Largest message, with its header, that Open MPI sends without a handshake.";
    MaxSendSize "max_send_size" = "65664", FRAGMENT,
        "Largest fragment, with its header";
    PipelineSize "pipeline_size" = "32800", FRAGMENT,
        "Size of the fragments in which Open MPI sends longer messages, up to max_send_size";
    SingleCopy "single_copy" = "on", Kind::Switch,
        "Let put and get copy straight between processes where the kernel allows it";
    SingleCopyMin "single_copy_min" = "1k", Kind::Bytes { least: 1, most: 1 << 40 },
        "Smallest put or get that may use single copy";
    SingleCopySends "single_copy_sends" = "off", Kind::Switch,
        "On one host, fetch messages above the eager limits with get instead of pipelining them";
    TakeLines "take_lines" = "auto", Kind::Choice(&["auto", "on", "short", "off"]),
        "On one host, write to each cache line that has been received, so that its sender fills it faster. With short, not for messages above 8 KiB. auto is on for AMD's Zen 4, and short for Zen 5";
    SleepWhenIdle "sleep_when_idle" = "auto", Kind::Choice(&["auto", "on", "off"]),
        "Let a rank that waits in MPI give up its core. auto is on when the job has more ranks on the host than cores";
    LingerMs "linger_ms" = "10000", Kind::Number { least: 0, most: 86_400_000 },
        "How many milliseconds finalize waits for peers that have stopped taking queued data";
    TinyLimit "tiny_limit" = "40", Kind::Bytes { least: 0, most: 40 },
        "Largest tagged message that travels inside its header";
    ShortLimit "short_limit" = "16k", SHORT, "Largest tagged message in one fragment, on one host";
    SendEagerLimit "send_eager_limit" = "128k", EAGER,
        "Largest tagged message that a blocking send sends without a handshake, on one host";
    IsendEagerLimit "isend_eager_limit" = "128k", EAGER, "The same for a non-blocking send";
    RdmaShortLimit "rdma_short_limit" = "12272", SHORT, "As short_limit, between hosts";
    RdmaSendEagerLimit "rdma_send_eager_limit" = "48k", EAGER, "As send_eager_limit, between hosts";
    RdmaIsendEagerLimit "rdma_isend_eager_limit" = "12272", EAGER,
        "As isend_eager_limit, between hosts. It is lower, as a get needs nothing more of its sender";
    UnexpectedLimit "unexpected_limit" = "64m", Kind::Bytes { least: 0, most: 1 << 40 },
        "Most data held for tagged messages that came before their receive. The default gives way where the job would hang; a limit that you set does not";
    StagingWindow "staging_window" = "256k", Kind::Bytes { least: 4096, most: 64 << 20 }, "Size of the host buffers through which device memory is copied";
    StagingDepth "staging_depth" = "4", Kind::Number { least: 1, most: 64 }, "How many of them one message may have at a time";
    Dmabuf "dmabuf" = "on", Kind::Switch, "Let adapters reach device memory through a dma-buf, where they accept it";
    DmabufMin "dmabuf_min" = "4m", Kind::Bytes { least: 0, most: 1 << 40 }, "Smallest message for that. The memory is registered anew for each";
    DmabufMax "dmabuf_max" = "1024g", Kind::Bytes { least: 0, most: 1 << 40 }, "Largest message for that";
    Direct "direct" = "on", Kind::Switch, "Let MPI's sends and receives reach the MTL without passing through pml/cm";
    Rdma "rdma" = "on", Kind::Switch,
        "Use RDMA adapters for peers that do not share memory";
    Proxy "proxy" = "", Kind::Text("the path of a socket"), "Reach the adapters through the `ferrule proxy` that listens there";
    ProxyMode "proxy_mode" = "whole", Kind::Choice(&["whole", "bulk"]), "What the proxy does: everything, so that the rank opens no device, or only the sending of large fragments";
    RdmaEagerLimit "rdma_eager_limit" = "12k", FRAGMENT, "As eager_limit, between hosts. Unless it is set, eager_limit holds if that is";
    RdmaMaxSendSize "rdma_max_send_size" = "64k", FRAGMENT, "As pipeline_size, between hosts. Unless it is set, pipeline_size holds if that is";
    Protocols "protocols" = "all", Kind::Text("all, or a list of infiniband, roce and iwarp"), "Use only ports that speak these";
    MaxPorts "max_ports" = "16", Kind::Number { least: 1, most: 16 }, "How many ports to use, the nearest first";
    IfInclude "if_include" = "", PORTS,
        "Use only these ports";
    IfExclude "if_exclude" = "", PORTS,
        "Use all ports but these";
    IpaddrInclude "ipaddr_include" = "", NETWORKS,
        "On RoCE and iWARP, use only addresses in these networks";
    IpaddrExclude "ipaddr_exclude" = "", NETWORKS,
        "On RoCE and iWARP, use no address in these networks";
    GidIndex "gid_index" = "auto", Kind::Text("auto, or a number from 0 to 255"),
        "The one entry of each port's GID table to use";
    Mtu "mtu" = "auto", Kind::Text("auto, a power of two from 256 to 4096, or its code from 1 to 5"),
        "Largest MTU. Each connection takes the least of this and its two ports'";
    Pkey "pkey" = "0", Kind::Number { least: 0, most: 0xffff },
        "Partition key. 0 takes the first in each port's table with full membership";
    ServiceLevel "service_level" = "0", Kind::Number { least: 0, most: 15 },
        "InfiniBand service level";
    TrafficClass "traffic_class" = "0", Kind::Number { least: 0, most: 255 },
        "Traffic class, which on RoCE v2 and iWARP is the IP type of service";
    IbTimeout "ib_timeout" = "auto", Kind::Text("auto, or a number from 1 to 31"),
        "An adapter waits 4.096 microseconds times 2 to this power for an acknowledgement. With auto, 16 if there are several ports and 18 if not";
    IbRetryCount "ib_retry_count" = "6", Kind::Number { least: 0, most: 7 },
        "How often it then sends again before the connection counts as broken";
    ProbeMs "probe_ms" = "4000", MILLISECONDS,
        "How many milliseconds another host's ports have to answer a probe";
    ConnectTimeoutMs "connect_timeout_ms" = "30000", MILLISECONDS,
        "How many milliseconds a peer has to complete a connection";
    GraceMs "grace_ms" = "60000", MILLISECONDS, "For how many milliseconds a peer on another host may be out of reach before it is lost";
    MaxRails "max_rails" = "4", Kind::Number { least: 1, most: 8 }, "How many rails a large transfer is striped over";
    MaxConnections "max_connections" = "192", Kind::Number { least: 0, most: 1 << 20 },
        "How many peers get a connection. Further ones are reached by datagrams, except on iWARP";
    ReceiveQueues "receive_queues" = "S,256,1024,1008,128,64:S,2048,512,496,64,32:S,12288,256,248,32,8:S,65664,128,124,16,2",
        Kind::Text("queues such as P,128,64:S,64k,256"),
        "Sizes and counts of receive buffers, for each peer (P) or shared (S)";
    MemoryBudget "memory_budget" = "32m", Kind::Bytes { least: 256 << 10, most: 1 << 40 },
        "Most pinned memory for ferrule's own buffers. It is also held to a quarter of the memlock limit";
    MaxEagerRdma "max_eager_rdma" = "16", Kind::Number { least: 0, most: 1024 },
        "How many peers may write small messages straight into a ring";
    EagerRdmaThreshold "eager_rdma_threshold" = "16", Kind::Number { least: 1, most: 1 << 30 },
        "How many small messages a peer sends before it is offered a ring";
    MaxHwMsgSize "max_hw_msg_size" = "1g", Kind::Bytes { least: 4096, most: 1 << 31 },
        "Puts and gets are split at this size, or at the port's limit if that is lower";
    MaxReads "max_reads" = "16", Kind::Number { least: 1, most: 16 }, "How many gets and atomics may be in flight on a connection";
    MaxInlineData "max_inline_data" = "128", Kind::Bytes { least: 0, most: 1024 }, "Largest send that is copied into its work request, if the adapter allows as much";
    Coalesce "coalesce" = "on", Kind::Switch, "Send small messages that are waiting for the same peer as one";
    ZeroCopy "zero_copy" = "on", Kind::Switch, "Let adapters read and write the application's memory. Otherwise all data is copied";
    AtomicDomain "atomic_domain" = "auto", Kind::Choice(&["auto", "cpu", "adapter"]),
        "Who applies atomics to memory registered here. With auto, the adapter if it has them and there is one port";
    RegistrationCache "registration_cache" = "auto", Kind::Choice(&["auto", "userfaultfd", "hooks", "off"]),
        "How the registration cache learns of released memory. With auto, the first of the two that works";
    RegistrationBudget "registration_budget" = "1g", Kind::Bytes { least: 0, most: 1 << 50 },
        "Most application memory that stays pinned while not in use";
}
