//! The bindings against the installed headers. c_tests/fabric/ tests the provider through libfabric.

use super::bindings::*;
use std::mem::offset_of;

macro_rules! layouts {
    ($($name:ident: $($field:ident)*;)*) => {
        [$($((format!("offsetof(struct {}, {})", stringify!($name), stringify!($field).trim_end_matches('_')), offset_of!($name, $field) as i64),)*)*]
    };
}

/// Later releases add to the ends of these structs, so only offsets are compared.
#[rustfmt::skip]
#[test]
fn the_bindings_match_the_installed_headers() {
    let fields = layouts! {
        fi_provider: fi_version context name getinfo fabric cleanup;
        fi_info: caps mode addr_format dest_addrlen src_addr dest_addr handle tx_attr rx_attr ep_attr domain_attr fabric_attr;
        fi_tx_attr: caps mode op_flags msg_order comp_order inject_size size iov_limit rma_iov_limit;
        fi_rx_attr: caps mode op_flags msg_order comp_order size iov_limit;
        fi_ep_attr: type_ protocol protocol_version max_msg_size max_order_waw_size mem_tag_format rx_ctx_cnt auth_key_size;
        fi_domain_attr: name threading control_progress data_progress resource_mgmt av_type mr_mode mr_key_size cq_data_size
            ep_cnt max_ep_srx_ctx cntr_cnt mr_iov_limit caps auth_key_size mr_cnt;
        fi_fabric_attr: name;
        fid: context ops;
        fi_ops: close bind control;
        fid_fabric: ops api_version;
        fi_ops_fabric: domain eq_open;
        fid_domain: ops mr;
        fi_ops_domain: av_open cq_open endpoint cntr_open;
        fi_av_attr: type_ name flags;
        fi_ops_av: insert remove lookup straddr;
        fi_cq_attr: flags format wait_obj;
        fi_ops_cq: read readfrom readerr sread sreadfrom signal strerror;
        fi_cq_tagged_entry: flags len buf data tag;
        fi_cq_err_entry: tag olen err prov_errno err_data err_data_size;
        fi_cntr_attr: wait_obj flags;
        fi_ops_cntr: read readerr add set wait adderr seterr;
        fi_eq_attr: flags wait_obj;
        fi_ops_eq: read readerr write sread strerror;
        fid_mr: mem_desc key;
        fi_mr_attr: iov_count access offset requested_key context auth_key_size;
        fi_ops_mr: reg regv regattr;
        fid_ep: ops cm msg rma tagged atomic collective;
        fi_ops_ep: cancel getopt setopt;
        fi_ops_cm: getname;
        fi_msg: iov_count addr context data;
        fi_ops_msg: recv recvv recvmsg send sendv sendmsg inject senddata injectdata;
        fi_msg_tagged: iov_count addr tag ignore context data;
        fi_ops_tagged: recv recvv recvmsg send sendv sendmsg inject senddata injectdata;
        fi_msg_rma: iov_count addr rma_iov rma_iov_count context data;
        fi_ops_rma: read readv readmsg write writev writemsg inject writedata injectdata;
    };
    // Later releases drop constants too, so only those are compared that the provider uses.
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("src/fabric");
    let files = [folder.join("calls"), folder].into_iter().flat_map(|folder| folder.read_dir().unwrap().flatten());
    let code: String = files.filter(|file| file.file_name() != "bindings.rs").flat_map(|file| std::fs::read_to_string(file.path())).collect();
    let is_used = |name| code.split(|each: char| !each.is_alphanumeric() && each != '_').any(|word| word == name);
    let constants = include_str!("bindings.rs").lines().filter_map(|line| {
        let (name, rest) = line.strip_prefix("pub const ")?.split_once(':').filter(|(name, _)| is_used(*name))?;
        Some((name.to_owned(), rest.split_once("= ")?.1.strip_suffix(';')?.parse().ok()?))
    });
    let claims = Vec::from_iter(fields.into_iter().chain(constants));
    assert!(claims.len() > 250);
    let headers = ["fi_cm", "fi_rma", "fi_tagged", "providers/fi_prov"].map(|name| format!("#include <rdma/{name}.h>"));
    assert_eq!(crate::base::c_claims::complaints("cc", &headers.join("\n"), &claims), "");
}
