//! The table against the internal headers of the system's Open MPI 4.1, which Debian's libopenmpi-dev ships.
//! 5.0's own types are exercised by the MPI tests, as conda-forge ships no such headers.

use super::coll::*;
use super::mtl::*;
use super::osc::*;
use super::*;
use std::mem::offset_of;

macro_rules! fields {
    ($ours:ty = $theirs:literal: $($field:ident $name:literal),*) => {
        vec![$((format!("offsetof({}, {})", $theirs, $name), offset_of!($ours, $field) as i64)),*]
    };
}

macro_rules! values {
    ($($ours:expr => $theirs:literal),*) => { vec![$(($theirs.to_owned(), $ours as i64)),*] };
}

#[rustfmt::skip]
fn claims() -> Vec<(String, i64)> {
    [
        fields!(Class = "opal_class_t": destructors "cls_destruct_array", instance_size "cls_sizeof"),
        fields!(ProcName = "opal_process_name_t": job "jobid", rank "vpid"),
        fields!(Proc = "opal_proc_t": name "proc_name", locality "proc_flags"),
        fields!(Datatype = "opal_datatype_t": flags "flags", size "size", true_lower_bound "true_lb",
            lower_bound "lb", upper_bound "ub", entry_count "opt_desc.used", entries "opt_desc.desc"),
        fields!(DatatypeEntry = "dt_elem_desc_t": kind "elem.common.type", count "elem.count", block_len "elem.blocklen",
            stride "elem.extent", offset "elem.disp", count "loop.items", block_len "loop.loops", offset "loop.extent"),
        values!(size_of::<DatatypeEntry>() => "sizeof(dt_elem_desc_t)", DATATYPE_LOOP => "OPAL_DATATYPE_LOOP",
            FLAG_SEND_IN_PLACE => "MCA_BTL_FLAGS_SEND_INPLACE", OB1_EAGER_TAG => "MCA_BTL_TAG_PML + 1"),
        fields!(Convertor = "opal_convertor_t": flags "flags", total "local_size", datatype "pDesc", count "count", base "pBaseBuf",
            converted "bConverted"),
        fields!(Segment = "mca_btl_base_segment_t": address "seg_addr", len "seg_len"),
        fields!(Descriptor = "mca_btl_base_descriptor_t": segments "des_segments", segment_count "des_segment_count",
            callback "des_cbfunc", data "des_cbdata", context "des_context", flags "des_flags", order "order"),
        fields!(Trigger<Receive4> = "mca_btl_active_message_callback_t": function "cbfunc", data "cbdata"),
        fields!(Component<BtlCalls> = "mca_btl_base_component_t": project "btl_version.mca_project_name",
            project_version "btl_version.mca_project_major_version", framework "btl_version.mca_type_name",
            framework_version "btl_version.mca_type_major_version", name "btl_version.mca_component_name",
            version "btl_version.mca_component_major_version", query "btl_version.mca_query_component",
            register "btl_version.mca_register_component_params", calls "btl_init"),
        fields!(Module = "mca_btl_base_module_t": component "btl_component", eager_limit "btl_eager_limit",
            rendezvous_eager_limit "btl_rndv_eager_limit", max_send_size "btl_max_send_size",
            pipeline_send_length "btl_rdma_pipeline_send_length", pipeline_fragment_size "btl_rdma_pipeline_frag_size",
            min_pipeline_size "btl_min_rdma_pipeline_size", exclusivity "btl_exclusivity", latency "btl_latency",
            bandwidth "btl_bandwidth", flags "btl_flags", atomic_flags "btl_atomic_flags",
            handle_size "btl_registration_handle_size", get_limit "btl_get_limit", get_alignment "btl_get_alignment",
            put_limit "btl_put_limit", put_alignment "btl_put_alignment",
            get_registration_threshold "btl_get_local_registration_threshold",
            put_registration_threshold "btl_put_local_registration_threshold", add_procs "btl_add_procs",
            del_procs "btl_del_procs", register "btl_register", finalize "btl_finalize", alloc "btl_alloc",
            free "btl_free", prepare_src "btl_prepare_src", send "btl_send", sendi "btl_sendi", put "btl_put",
            get "btl_get", dump "btl_dump", atomic_op "btl_atomic_op", atomic_fop "btl_atomic_fop",
            atomic_cswap "btl_atomic_cswap", register_mem "btl_register_mem", deregister_mem "btl_deregister_mem",
            memory_pool "btl_mpool", register_error "btl_register_error", tail "btl_ft_event"),
        fields!(OpalValue = "opal_value_t": class "super.super.obj_class", key "key", kind "type", size "data.bo.size",
            bytes "data.bo.bytes"),
        fields!(OpalPmix = "opal_pmix_base_module_t": put "put", get "get"),
        values!(size_of::<Component<BtlCalls>>() => "sizeof(mca_btl_base_component_t)", size_of::<OpalValue>() => "sizeof(opal_value_t)",
            size_of::<Trigger<Receive4>>() => "sizeof(mca_btl_active_message_callback_t)",
            CLASS_SIZES[0].1[0][0] => "sizeof(opal_object_t)", CLASS_SIZES[1].1[0][0] => "sizeof(mca_btl_base_descriptor_t)",
            CLASS_SIZES[2].1[0][0] => "sizeof(opal_convertor_t)", CLASS_SIZES[3].1[0][0] => "sizeof(opal_proc_t)"),
        values!(SUCCESS => "OPAL_SUCCESS", ERROR => "OPAL_ERROR", ERR_OUT_OF_RESOURCE => "OPAL_ERR_OUT_OF_RESOURCE",
            ERR_BAD_PARAM => "OPAL_ERR_BAD_PARAM", ERR_NOT_SUPPORTED => "OPAL_ERR_NOT_SUPPORTED",
            ERR_UNREACH => "OPAL_ERR_UNREACH", ERR_NOT_AVAILABLE => "OPAL_ERR_NOT_AVAILABLE"),
        values!(FLAG_SEND => "MCA_BTL_FLAGS_SEND", FLAG_PUT => "MCA_BTL_FLAGS_PUT", FLAG_GET => "MCA_BTL_FLAGS_GET",
            FLAG_ATOMIC_OPS => "MCA_BTL_FLAGS_ATOMIC_OPS", FLAG_ATOMIC_FOPS => "MCA_BTL_FLAGS_ATOMIC_FOPS",
            ATOMICS_SUPPORTED => "CAN(ADD) | CAN(AND) | CAN(OR) | CAN(XOR) | CAN(LAND) | CAN(LOR) | CAN(LXOR) | CAN(SWAP) \
                                  | CAN(32BIT) | CAN(CSWAP)",
            ATOMIC_32BIT => "MCA_BTL_ATOMIC_FLAG_32BIT", ATOMIC_ADD => "MCA_BTL_ATOMIC_ADD",
            ATOMIC_AND => "MCA_BTL_ATOMIC_AND", ATOMIC_OR => "MCA_BTL_ATOMIC_OR", ATOMIC_XOR => "MCA_BTL_ATOMIC_XOR",
            ATOMIC_LAND => "MCA_BTL_ATOMIC_LAND", ATOMIC_LOR => "MCA_BTL_ATOMIC_LOR", ATOMIC_LXOR => "MCA_BTL_ATOMIC_LXOR",
            ATOMIC_SWAP => "MCA_BTL_ATOMIC_SWAP", crate::link::region::REMOTE_READ => "MCA_BTL_REG_FLAG_REMOTE_READ",
            crate::link::region::REMOTE_WRITE => "MCA_BTL_REG_FLAG_REMOTE_WRITE",
            crate::link::region::REMOTE_ATOMIC => "MCA_BTL_REG_FLAG_REMOTE_ATOMIC"),
        values!(DESCRIPTOR_OWNERSHIP => "MCA_BTL_DES_FLAGS_BTL_OWNERSHIP", NO_ORDER => "MCA_BTL_NO_ORDER",
            DESCRIPTOR_ALWAYS_CALLBACK => "MCA_BTL_DES_SEND_ALWAYS_CALLBACK", TAG_COUNT => "MCA_BTL_TAG_MAX",
            ERROR_FATAL => "MCA_BTL_ERROR_FLAGS_FATAL", EXCLUSIVITY_HIGH => "MCA_BTL_EXCLUSIVITY_HIGH",
            PROC_ON_HOST => "OPAL_PROC_ON_HOST", CONVERTOR_NO_OP => "CONVERTOR_NO_OP", CONVERTOR_DEVICE => "CONVERTOR_CUDA",
            CONVERTOR_COMPLETED => "CONVERTOR_COMPLETED", CONVERTOR_UNIFIED => "CONVERTOR_CUDA_UNIFIED",
            VARIABLE_STRING => "MCA_BASE_VAR_TYPE_STRING", VARIABLE_SCOPE_READONLY => "MCA_BASE_VAR_SCOPE_READONLY",
            INFO_LEVEL_1 => "OPAL_INFO_LVL_1", SCOPE_GLOBAL => "OPAL_PMIX_GLOBAL", OPAL_BYTE_OBJECT => "OPAL_BYTE_OBJECT"),
        vec![(format!("sizeof(mca_btl_base_module_t) + 24 <= {}", size_of::<Module>()), 1)],
    ]
    .concat()
}

#[rustfmt::skip]
fn claims_of_the_mtl() -> Vec<(String, i64)> {
    [
        fields!(Object = "opal_object_t": class "obj_class", references "obj_reference_count"),
        fields!(Group = "ompi_group_t": size "grp_proc_count", own_rank "grp_my_rank", procs "grp_proc_pointers", flags "grp_flags"),
        fields!(PointerArray = "opal_pointer_array_t": items "addr"),
        fields!(MpiStatus = "MPI_Status": source "MPI_SOURCE", tag "MPI_TAG", error "MPI_ERROR", cancelled "_cancelled", bytes "_ucount"),
        fields!(Request = "ompi_request_t": kind "req_type", status "req_status", complete "req_complete", state "req_state",
            is_persistent "req_persistent", fortran_index "req_f_to_c_index", start "req_start", free "req_free",
            cancel "req_cancel", on_completion "req_complete_cb", communicator "req_mpi_object"),
        fields!(PmlRequest = "mca_pml_base_request_t": datatype "req_datatype", convertor "req_convertor"),
        fields!(BmlEntry = "mca_bml_base_btl_t": flags "btl_flags", module "btl", endpoint "btl_endpoint"),
        fields!(Waiter = "ompi_wait_sync_t": outstanding "count"),
        fields!(MtlRequest = "mca_mtl_request_t": request "ompi_req", complete "completion_callback"),
        fields!(MessageHandle = "ompi_message_t": fortran_index "m_f_to_c_index", communicator "comm", ours "req_ptr",
            peer "peer", bytes "count"),
        fields!(Component<MtlCalls> = "mca_mtl_base_component_t": calls "mtl_init"),
        fields!(MtlModule = "mca_mtl_base_module_t": largest_context "mtl_max_contextid", largest_tag "mtl_max_tag",
            request_size "mtl_request_size", flags "mtl_flags", add_procs "mtl_add_procs", del_procs "mtl_del_procs",
            finalize "mtl_finalize", send "mtl_send", isend "mtl_isend", irecv "mtl_irecv", iprobe "mtl_iprobe",
            imrecv "mtl_imrecv", improbe "mtl_improbe", cancel "mtl_cancel", add_comm "mtl_add_comm", del_comm "mtl_del_comm"),
        values!(IDENTITY_OFFSETS[0] => "offsetof(ompi_communicator_t, c_contextid)",
            IDENTITY_OFFSETS[0] + offset_of!(Identity, rank) => "offsetof(ompi_communicator_t, c_my_rank)",
            POINT_TO_POINT_OFFSETS[0] => "offsetof(mca_pml_base_module_t, pml_irecv)",
            POINT_TO_POINT_OFFSETS[0] + offset_of!(PointToPoint, send) => "offsetof(mca_pml_base_module_t, pml_send)",
            TEST_OFFSET => "offsetof(ompi_request_fns_t, req_test)",
            PML_LIMITS_OFFSET => "offsetof(mca_pml_base_module_t, pml_max_contextid)"),
        std::iter::zip(["recv", "send", "probe", "mprobe", "mrecv"], BLOCKING_PML_OFFSETS[0])
            .map(|(name, at)| (format!("offsetof(mca_pml_base_module_t, pml_{name})"), at as i64)).collect(),
        std::iter::zip(["wait", "wait_any", "wait_all", "wait_some"], (FIRST_WAIT_OFFSET..).step_by(8))
            .map(|(name, at)| (format!("offsetof(ompi_request_fns_t, req_{name})"), at as i64)).collect(),
        values!(MODE_SYNCHRONOUS => "MCA_PML_BASE_SEND_SYNCHRONOUS", MODE_BUFFERED => "MCA_PML_BASE_SEND_BUFFERED",
            MODE_READY => "MCA_PML_BASE_SEND_READY", ANY => "MPI_ANY_SOURCE", ANY => "MPI_ANY_TAG", 0 => "OMPI_REQUEST_PML",
            MPI_ERR_TRUNCATE => "MPI_ERR_TRUNCATE", MPI_ERR_OTHER => "MPI_ERR_OTHER", NO_FORTRAN_INDEX => "MPI_UNDEFINED",
            REQUEST_INACTIVE => "OMPI_REQUEST_INACTIVE", REQUEST_ACTIVE => "OMPI_REQUEST_ACTIVE", GROUP_DENSE => "OMPI_GROUP_DENSE",
            DATATYPE_CONTIGUOUS => "OPAL_DATATYPE_FLAG_CONTIGUOUS", DATATYPE_NO_GAPS => "OPAL_DATATYPE_FLAG_NO_GAPS",
            DATATYPE_PREDEFINED => "OMPI_DATATYPE_FLAG_PREDEFINED", CONVERTOR_SEND => "CONVERTOR_SEND"),
    ]
    .concat()
}

#[test]
fn the_mtls_table_matches_the_headers() {
    let headers = [
        "ompi_config",
        "ompi/mca/mtl/mtl",
        "ompi/mca/pml/pml",
        "ompi/communicator/communicator",
        "ompi/mca/pml/base/pml_base_request",
        "ompi/mca/bml/bml",
        "ompi/message/message",
        "ompi/datatype/ompi_datatype",
        "opal/datatype/opal_convertor",
    ];
    let preamble = headers.map(|name| format!("#include \"{name}.h\"\n")).concat();
    assert_eq!(crate::base::c_claims::complaints("mpicc.openmpi", &preamble, &claims_of_the_mtl()), "");
}

#[rustfmt::skip]
fn claims_of_the_osc() -> Vec<(String, i64)> {
    [
        fields!(Win = "ompi_win_t": group "w_group", module "w_osc_module"),
        fields!(Component<OscCalls> = "ompi_osc_base_component_t": calls "osc_init"),
        fields!(OscModule = "ompi_osc_base_module_t": shared_query "osc_win_shared_query", attach "osc_win_attach",
            detach "osc_win_detach", free "osc_free", put "osc_put", get "osc_get", accumulate "osc_accumulate",
            compare_and_swap "osc_compare_and_swap", fetch_and_op "osc_fetch_and_op", get_accumulate "osc_get_accumulate",
            rput "osc_rput", rget "osc_rget", raccumulate "osc_raccumulate", rget_accumulate "osc_rget_accumulate",
            fence "osc_fence", start "osc_start", complete "osc_complete", post "osc_post", wait "osc_wait", test "osc_test",
            lock "osc_lock", unlock "osc_unlock", lock_all "osc_lock_all", unlock_all "osc_unlock_all", sync "osc_sync",
            flush "osc_flush", flush_all "osc_flush_all", flush_local "osc_flush_local", flush_local_all "osc_flush_local_all"),
        values!(size_of::<Win>() => "sizeof(ompi_win_t)", size_of::<OscModule>() => "sizeof(ompi_osc_base_module_t)",
            size_of::<Component<OscCalls>>() => "sizeof(ompi_osc_base_component_t)",
            OP_FUNCTIONS_OFFSET => "offsetof(ompi_op_t, o_func.intrinsic.fns)",
            DATATYPE_NUMBER_OFFSET => "offsetof(ompi_datatype_t, id)", FLAVOR_CREATE => "MPI_WIN_FLAVOR_CREATE",
            FLAVOR_ALLOCATE => "MPI_WIN_FLAVOR_ALLOCATE", FLAVOR_DYNAMIC => "MPI_WIN_FLAVOR_DYNAMIC",
            MODEL_UNIFIED => "MPI_WIN_UNIFIED", LOCK_EXCLUSIVE => "MPI_LOCK_EXCLUSIVE", MODE_NO_CHECK => "MPI_MODE_NOCHECK",
            MODE_NO_PRECEDE => "MPI_MODE_NOPRECEDE",
            MODE_NO_SUCCEED => "MPI_MODE_NOSUCCEED", PROC_NULL => "MPI_PROC_NULL", MPI_ERR_BUFFER => "MPI_ERR_BUFFER",
            MPI_ERR_TYPE => "MPI_ERR_TYPE", MPI_ERR_RANK => "MPI_ERR_RANK", MPI_ERR_GROUP => "MPI_ERR_GROUP",
            MPI_ERR_OP => "MPI_ERR_OP", MPI_ERR_BASE => "MPI_ERR_BASE", MPI_ERR_NO_MEM => "MPI_ERR_NO_MEM",
            MPI_ERR_RMA_SYNC => "MPI_ERR_RMA_SYNC", MPI_ERR_RMA_RANGE => "MPI_ERR_RMA_RANGE",
            MPI_ERR_RMA_ATTACH => "MPI_ERR_RMA_ATTACH", MPI_ERR_RMA_FLAVOR => "MPI_ERR_RMA_FLAVOR"),
    ]
    .concat()
}

fn with_the_header_of_ops(headers: &[&str]) -> String {
    let folders = std::process::Command::new("mpicc.openmpi").arg("--showme:incdirs").output().unwrap().stdout;
    let read_op = |folder: &str| std::fs::read_to_string(format!("{folder}/ompi/op/op.h")).ok();
    let op = String::from_utf8(folders).unwrap().split_whitespace().find_map(read_op).unwrap();
    // That header includes one for Fortran, which is not installed.
    let op = op.replace("ompi/mpi/fortran/base/fint_2_int.h", "mpi.h");
    headers.iter().map(|name| format!("#include \"{name}.h\"\n")).collect::<String>() + &op
}

#[test]
fn the_oscs_table_matches_the_headers() {
    let preamble = with_the_header_of_ops(&["ompi_config", "ompi/win/win"]);
    assert_eq!(crate::base::c_claims::complaints("mpicc.openmpi", &preamble, &claims_of_the_osc()), "");
}

#[rustfmt::skip]
fn claims_of_the_collectives() -> Vec<(String, i64)> {
    use Collective::*;
    let entries = [(Allgather, "allgather"), (Allreduce, "allreduce"), (Alltoall, "alltoall"), (Barrier, "barrier"),
        (Bcast, "bcast"), (Reduce, "reduce")];
    let places = |(collective, name): (Collective, &str)| {
        let (in_module, in_table) = (offset_of!(CollModule, entries) + 8 * collective as usize, size_of::<Installed>() * collective as usize);
        [(format!("offsetof(mca_coll_base_module_t, coll_{name})"), in_module as i64),
            (format!("offsetof(mca_coll_base_comm_coll_t, coll_{name})"), in_table as i64),
            (format!("offsetof(mca_coll_base_comm_coll_t, coll_{name}_module)"), (in_table + offset_of!(Installed, module)) as i64)]
    };
    [
        entries.into_iter().flat_map(places).collect(),
        fields!(CollModule = "mca_coll_base_module_t": enable "coll_module_enable"),
        fields!(Component<CollCalls> = "mca_coll_base_component_t": calls "collm_init_query"),
        fields!(Op = "ompi_op_t": flags "o_flags"),
        fields!(Datatype = "opal_datatype_t": true_upper_bound "true_ub"),
        values!(size_of::<Component<CollCalls>>() => "sizeof(mca_coll_base_component_t)",
            COLL_CLASS_SIZES[0].1[0][0] => "sizeof(mca_coll_base_module_t)",
            COLL_TABLE_OFFSETS[0] => "offsetof(ompi_communicator_t, c_coll) - offsetof(ompi_communicator_t, c_remote_group)",
            IDENTITY_OFFSETS[0] + offset_of!(Identity, flags) => "offsetof(ompi_communicator_t, c_flags)",
            COMMUNICATOR_INTER => "OMPI_COMM_INTER", IN_PLACE => "(size_t)MPI_IN_PLACE", COLL_TAG => "MCA_COLL_BASE_TAG_ALLREDUCE",
            MODE_STANDARD => "MCA_PML_BASE_SEND_STANDARD", MPI_ERR_INTERN => "MPI_ERR_INTERN", OP_COMMUTES => "OMPI_OP_FLAGS_COMMUTE"),
    ]
    .concat()
}

#[test]
fn the_table_of_the_collectives_matches_the_headers() {
    let headers = ["ompi_config", "ompi/communicator/communicator", "ompi/mca/coll/base/coll_tags", "ompi/mca/pml/pml"];
    let preamble = with_the_header_of_ops(&headers);
    assert_eq!(crate::base::c_claims::complaints("mpicc.openmpi", &preamble, &claims_of_the_collectives()), "");
    assert!(COLL_CLASS_SIZES[0].1.concat().iter().all(|&size| size <= size_of::<CollModule>()));
}

fn complaints(claims: &[(String, i64)]) -> String {
    let preamble = "#include \"opal_config.h\"\n#include \"opal/mca/btl/btl.h\"\n#include \"opal/mca/pmix/pmix.h\"\n\
                    #include \"opal/datatype/opal_datatype_internal.h\"\n\
                    #define CAN(op) MCA_BTL_ATOMIC_SUPPORTS_##op";
    crate::base::c_claims::complaints("mpicc.openmpi", preamble, claims)
}

#[test]
fn the_table_matches_the_headers() {
    let complaints = complaints(&claims());
    assert!(complaints.is_empty(), "{complaints}");
}

#[test]
fn a_wrong_offset_would_be_noticed() {
    let wrong = [("offsetof(opal_proc_t, proc_flags)".to_owned(), offset_of!(Proc, name) as i64)];
    assert!(complaints(&wrong).contains("static assertion failed"));
}

#[test]
fn a_span_can_be_passed_as_a_segment() {
    let span = crate::base::span::Span::leak(&[1, 2, 3]);
    // SAFETY: both are two words, as the compiler checks.
    let segment: Segment = unsafe { std::mem::transmute(span) };
    assert_eq!((segment.address, segment.len), (span.start(), 3));
}
