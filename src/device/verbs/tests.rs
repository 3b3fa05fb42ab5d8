//! The bindings against the installed headers, and the conformance suite on whatever adapter there is.

use super::*;
use crate::base::error::Status;
use crate::base::settings::Settings;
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
        ibv_context: device, async_fd, ops.poll_cq, ops.req_notify_cq, ops.post_send, ops.post_recv, ops.post_srq_recv;
        ibv_device: transport_type, name;
        ibv_device_attr: vendor_id, max_qp_wr, max_sge, max_sge_rd, max_cqe, max_qp_rd_atom, max_qp_init_rd_atom, atomic_cap,
            max_srq, max_srq_wr, phys_port_cnt;
        ibv_port_attr: state, active_mtu, gid_tbl_len, max_msg_sz, pkey_tbl_len, lid, link_layer;
        ibv_mr: lkey, rkey;
        ibv_cq: context;
        ibv_srq: context;
        ibv_qp: context, qp_num;
        ibv_comp_channel: fd;
        ibv_wc: wr_id, status, byte_len, qp_num;
        ibv_send_wr: sg_list, num_sge, opcode, send_flags, wr.rdma.rkey, wr.atomic.swap, wr.atomic.rkey, wr.ud.remote_qkey;
        ibv_recv_wr: next, sg_list, num_sge;
        ibv_qp_init_attr: send_cq, recv_cq, srq, cap.max_inline_data, qp_type;
        ibv_qp_attr: path_mtu, qkey, rq_psn, sq_psn, dest_qp_num, qp_access_flags, ah_attr.grh.traffic_class, ah_attr.dlid,
            ah_attr.port_num, pkey_index, max_rd_atomic, max_dest_rd_atomic, min_rnr_timer, port_num, timeout, rnr_retry;
        ibv_async_event: event_type;
        rdma_cm_id: verbs, port_num;
        rdma_cm_event: id, event, param.conn.private_data, param.conn.private_data_len, param.conn.qp_num;
    };
    let sizes = sizes!(ibv_device_attr, ibv_wc, ibv_send_wr, ibv_recv_wr, ibv_qp_init_attr, ibv_srq_init_attr, ibv_qp_attr,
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

/// The two-guest rig runs this too, where it sets the variable.
#[test]
fn an_adapter_conforms_and_its_absence_is_no_fault() {
    match Verbs::open(Options::read(&Settings::default()).unwrap()) {
        Ok(mut verbs) => crate::device::conformance::run(&mut verbs),
        Err(error) => {
            assert!(error.status() == Status::Unreachable && std::env::var_os("RIG_DEVICE").is_none(), "{error}")
        }
    }
}

#[test]
fn a_request_without_sges_still_points_at_one() {
    let work = Work { id: 0, verb: Verb::Write(Default::default()), sges: &[], inline: false, signalled: true };
    let request = queues::translate(work);
    // SAFETY: that it can be read is what is tested.
    assert_eq!((request.num_sge, unsafe { (*request.sg_list).length }), (0, 0));
}

#[test]
fn a_full_membership_is_preferred() {
    let choose = |wanted| context::choose_partition([0x7fff, 0x8000, 0x0005, 0x8006, 0x8005].into_iter(), wanted);
    assert_eq!([0, 5, 0x7fff, 7].map(choose), [Some(3), Some(4), Some(0), None]);
}
