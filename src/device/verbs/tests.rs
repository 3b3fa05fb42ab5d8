//! The bindings against the installed headers, and the conformance suite on whatever adapter there is.
//!
//! The ignored tests need the two-guest rig, where `c_tests/test_adapters.py` runs them.

use super::*;
use crate::base::error::Status;
use crate::base::settings::Settings;
use crate::device::conformance::until;
use crate::device::port::{Contact, as_gid};
use crate::device::{LOCAL_WRITE, REMOTE_ATOMIC, STRICT_ORDER, Verb};
use std::mem::offset_of;

macro_rules! layouts {
    ($($name:ident: $($($field:ident).+),*;)*) => {
        [$($((format!("offsetof(struct {}, {})", stringify!($name), stringify!($($field).+)), offset_of!($name, $($field).+) as i64),)*)*]
    };
}

macro_rules! sizes {
    ($($name:ident),*) => { [$((format!("sizeof(struct {})", stringify!($name)), size_of::<$name>() as i64)),*] };
}

#[rustfmt::skip]
#[test]
fn the_bindings_match_the_installed_headers() {
    let fields = layouts! {
        verbs_context: create_qp_ex, sz, context;
        ibv_qp_init_attr_ex: send_cq, recv_cq, cap.max_inline_data, qp_type, comp_mask, pd, send_ops_flags;
        ibv_qp_ex: wr_id, wr_flags, wr_rdma_write, wr_send, wr_set_ud_addr, wr_set_inline_data, wr_set_sge, wr_start, wr_complete;
        ibv_context: device, async_fd, num_comp_vectors, abi_compat, ops.poll_cq, ops.req_notify_cq, ops.post_send, ops.post_recv;
        ibv_device: transport_type, name;
        ibv_device_attr: vendor_id, max_qp, max_ah, max_qp_wr, max_sge, max_sge_rd, max_cqe, max_qp_rd_atom, max_qp_init_rd_atom, atomic_cap,
            phys_port_cnt;
        ibv_port_attr: state, active_mtu, gid_tbl_len, max_msg_sz, pkey_tbl_len, lid, link_layer;
        ibv_mr: lkey, rkey;
        ibv_cq: context;
        ibv_qp: context, qp_num;
        ibv_comp_channel: fd;
        ibv_wc: wr_id, status, byte_len, qp_num;
        ibv_send_wr: sg_list, num_sge, opcode, send_flags, wr.rdma.rkey, wr.atomic.swap, wr.atomic.rkey, wr.ud.remote_qkey;
        ibv_recv_wr: next, sg_list, num_sge;
        ibv_qp_init_attr: send_cq, recv_cq, cap.max_inline_data, qp_type;
        ibv_qp_attr: path_mtu, qkey, rq_psn, sq_psn, dest_qp_num, qp_access_flags, ah_attr.grh.traffic_class, ah_attr.dlid,
            ah_attr.port_num, pkey_index, max_rd_atomic, max_dest_rd_atomic, min_rnr_timer, port_num, timeout, rnr_retry;
        ibv_async_event: event_type;
        rdma_cm_id: verbs, port_num;
        rdma_cm_event: id, event, param.conn.private_data, param.conn.private_data_len, param.conn.qp_num;
    };
    let sizes = sizes!(ibv_device_attr, ibv_wc, ibv_send_wr, ibv_recv_wr, ibv_qp_init_attr, ibv_qp_attr,
        ibv_ah_attr, ibv_async_event, rdma_conn_param);
    let sge = [("sizeof(struct ibv_sge)", size_of::<Sge>()), ("offsetof(struct ibv_sge, length)", offset_of!(Sge, len)),
        ("offsetof(struct ibv_sge, lkey)", offset_of!(Sge, key)), ("RDMA_OPTION_ID | RDMA_OPTION_ID_TOS", 0)];
    let mut claims = [&fields[..], &sizes, &sge.map(|(theirs, ours)| (theirs.to_owned(), ours as i64))].concat();
    let constants = include_str!("bindings.rs").lines().filter_map(|line| {
        let (name, rest) = line.strip_prefix("pub const ")?.split_once(':')?;
        Some((name.to_owned(), rest.split_once("= ")?.1.strip_suffix(';')?.parse().ok()?))
    });
    claims.extend(constants);
    assert!(claims.len() > 250);
    let headers = "#include <infiniband/verbs.h>\n#include <rdma/rdma_cma.h>";
    assert_eq!(crate::base::c_claims::complaints("cc", headers, &claims), "");
}

fn open() -> Result<Verbs> {
    Verbs::open(Options::read(&Settings::parse(&std::env::var("TEST_SETTINGS").unwrap_or_default())?)?)
}

/// A device, and the route from its first port to itself.
fn looped() -> (Verbs, Route) {
    let verbs = open().unwrap();
    let Port { lid, service, ref gids, .. } = verbs.ports[0];
    let to = Contact { gid: gids[0].bytes, lid, service };
    (verbs, Route { port: 0, gid: 0, to })
}

fn send(verbs: &mut Verbs, route: &Route, bytes: &[u8], is_urgent: bool) {
    until(verbs, |verbs| verbs.send_datagram(route, bytes, is_urgent).then_some(()));
}

fn receive(verbs: &mut Verbs) -> Vec<u8> {
    let mut bytes = vec![9; 9];
    assert_eq!(until(verbs, |verbs| verbs.next_datagram(&mut bytes)), 0);
    bytes
}

/// The two-guest rig runs this too, where it sets the variable.
#[test]
fn an_adapter_conforms_and_its_absence_is_no_fault() {
    match open() {
        Ok(mut verbs) => crate::device::conformance::run(&mut verbs),
        Err(error) => {
            assert!(error.status() == Status::Unreachable && std::env::var_os("RIG_DEVICE").is_none(), "{error}")
        }
    }
}

#[test]
fn a_request_without_sges_still_points_at_one() {
    let work = Work { id: 0, verb: Verb::Write(Default::default()), sges: &[], inline: false, signalled: true };
    let mut request = std::mem::MaybeUninit::zeroed();
    queues::translate(work, 0, None, &mut request);
    // SAFETY: that the SGE can be read is what is tested.
    assert_eq!(unsafe { (request.assume_init().num_sge, (*request.assume_init().sg_list).length) }, (0, 0));
}

#[test]
fn a_full_membership_is_preferred() {
    let choose = |wanted| context::choose_partition([0x7fff, 0x8000, 0x0005, 0x8006, 0x8005].into_iter(), wanted);
    assert_eq!([0, 5, 0x7fff, 7].map(choose), [Some(3), Some(4), Some(0), None]);
}

#[test]
fn the_site_chooses_the_traffic_class_and_a_bond_is_seen_through_a_vlan() {
    let sys = std::env::temp_dir().join(format!("ferrule-sysfs-{}", std::process::id()));
    let files = [
        ("class/infiniband/both/tc/1/traffic_class", "Global tclass=0\n"),
        ("kernel/config/rdma_cm/both/ports/1/default_roce_tos", "96\n"),
        ("class/infiniband/cm/tc/1/traffic_class", ""),
        ("kernel/config/rdma_cm/cm/ports/1/default_roce_tos", "96\n"),
        ("kernel/config/rdma_cm/unset/ports/1/default_roce_tos", "0\n"),
        ("vlan/lower_bond0/bonding/mode", "802.3ad 4\n"),
        ("vlan/lower_bond0/bonding/ad_num_ports", "2\n"),
        ("xor/bonding/mode", "balance-xor 2\n"),
        ("xor/bonding/slaves", "a b c\n"),
        ("spare/bonding/mode", "active-backup 1\n"),
        ("spare/bonding/slaves", "a b\n"),
    ];
    for (file, text) in files.map(|(name, text)| (sys.join(name), text)) {
        std::fs::create_dir_all(file.parent().unwrap()).and_then(|()| std::fs::write(&file, text)).unwrap();
    }
    let classes = ["both", "cm", "unset", "absent"].map(|adapter| host::roce_traffic_class(&sys, adapter, 1));
    let members = ["vlan", "xor", "spare", "absent"].map(|name| host::bond_members(&sys.join(name)));
    std::fs::remove_dir_all(sys).unwrap();
    assert_eq!((classes, members), ([0, 96, 106, 106], [2, 3, 1, 1]));
}

#[test]
#[ignore = "it needs the rig"]
fn on_any_port_as_many_datagrams_wait_as_it_says() {
    let (mut verbs, route) = looped();
    let (longest, by_udp) = (128 << verbs.ports[0].mtu, verbs.ports[0].by_udp);
    for (more, expected) in [(0, 32), (3, 35), (5000, 2047), (1, 2047)] {
        let (before, pinned) = (verbs.datagram_buffers(0), verbs.add_datagram_buffers(0, more));
        let count = verbs.datagram_buffers(0);
        assert!(if by_udp { count >= 32 } else { count == expected }, "{count}");
        assert!(pinned >= (count - before) * longest && (pinned > 0) == (count > before));
        let datagram = |at: usize| vec![at as u8; if before == count { longest } else { 1 + at * 37 % longest }];
        (0..count.min(300)).for_each(|at| send(&mut verbs, &route, &datagram(at), false));
        (0..count.min(300)).for_each(|at| assert!(receive(&mut verbs) == datagram(at), "{at}"));
    }
}

#[test]
#[ignore = "it needs the rig"]
fn on_any_port_only_urgent_datagrams_wake_until_all_are_asked_for() {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    let (mut verbs, route) = looped();
    send(&mut verbs, &route, b"first", false);
    receive(&mut verbs);
    for (only_urgent, is_urgent) in [(true, false), (true, true), (false, false)] {
        verbs.arm_for_datagrams(only_urgent);
        while verbs.next_event().is_some() {}
        send(&mut verbs, &route, b"next", is_urgent);
        let is_expected = is_urgent || !only_urgent;
        let wait = Timespec { tv_sec: if is_expected { 20 } else { 0 }, tv_nsec: 100_000_000 };
        assert_eq!(poll(&mut [PollFd::new(&verbs.alarm(), PollFlags::IN)], Some(&wait)), Ok(is_expected.into()));
        assert!(matches!(until(&mut verbs, Verbs::next_event), Event::Datagram { bytes, .. } if bytes == b"next"));
    }
}

/// The rig has nobody at these addresses of its first rail.
#[test]
#[ignore = "it needs the rig"]
fn on_ethernet_datagrams_for_silent_neighbours_are_refused_in_the_end() {
    let (mut verbs, route) = looped();
    let silent = |at: usize| {
        let gid = as_gid([192, 0, 2, 64 + (at % 60) as u8].into());
        Route { to: Contact { gid, ..route.to }, ..route }
    };
    let (longest, by_udp) = (128 << verbs.ports[0].mtu, verbs.ports[0].by_udp);
    let is_refused =
        |&at: &usize| !verbs.send_datagram(&silent(if by_udp { at } else { 0 }), &vec![at as u8; longest], false);
    let accepted = (0..5000).find(is_refused).expect("they are dropped unseen");
    assert!(accepted >= 16, "{accepted}");
    send(&mut verbs, &route, b"others get through", false);
    assert_eq!(receive(&mut verbs), b"others get through");
}

/// RoCE ignores LIDs, so these routes all lead here, though each takes an address handle.
#[test]
#[ignore = "it needs the rig"]
fn on_roce_more_neighbours_are_reached_than_there_are_handles() {
    let (mut verbs, route) = looped();
    for lid in 0..150u16 {
        let (route, mut bytes) = (Route { to: Contact { lid, ..route.to }, ..route }, Vec::new());
        until(&mut verbs, |verbs| {
            verbs.send_datagram(&route, &lid.to_le_bytes(), false);
            std::thread::sleep(std::time::Duration::from_millis(1));
            std::iter::from_fn(|| verbs.next_datagram(&mut bytes).map(|_| bytes == lid.to_le_bytes()))
                .find(|&is_it| is_it)
        });
    }
}

#[test]
#[ignore = "it needs the rig"]
fn under_the_stand_in_queue_pairs_run_out_and_come_back() {
    let mut verbs = open().unwrap();
    let cq = verbs.create_cq(0, 16).unwrap();
    let spec = QpSpec { port: 0, cq, send_depth: 4, sges: 1, receive_depth: 1, is_bulk: false };
    let made: Vec<_> = (0..100).map_while(|_| verbs.create_qp(spec).ok()).collect();
    assert_eq!(verbs.create_qp(spec).err().map(|error| error.status()), Some(Status::NoMemory));
    verbs.destroy_qp(made[0].qp);
    assert_eq!(verbs.create_qp(spec).unwrap().largest_inline, made[0].largest_inline);
    let Port { by_udp, .. } = verbs.ports[0];
    println!("most_qps={} inline={} by_udp={by_udp}", verbs.adapters[0].most_qps, made[0].largest_inline);
    // The stand-in records the flags of each, by its length.
    let memory = verbs.allocate(4096).unwrap();
    for (len, access) in [(1, 0), (2, STRICT_ORDER), (3, REMOTE_ATOMIC)] {
        verbs.register(0, memory.take(len), LOCAL_WRITE | access).unwrap();
    }
}

#[test]
#[ignore = "it needs the rig"]
fn on_infiniband_a_new_lid_is_told() {
    let (mut verbs, route) = looped();
    send(&mut verbs, &route, b"wake", true);
    until(&mut verbs, |verbs| matches!(verbs.next_event()?, Event::Readdressed { port: 0 }).then_some(()));
    assert_eq!(verbs.ports[0].lid, route.to.lid + 256);
}
