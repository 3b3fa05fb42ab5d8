//! libibverbs and librdmacm, opened at run time. They stay loaded, as their providers cannot be unloaded.

use super::bindings::*;
use super::host::{pin_limit, too_little_may_be_pinned};
use crate::base::error::{Error, Result, Status};
use libc::{c_char, c_int, c_void};
use once_cell::sync::OnceCell;
use rustix::io::Errno;
use std::ptr::NonNull;

/// A call with a question mark is missing from older libraries.
macro_rules! library {
    ($table:ident = $file:literal, $package:literal: $($name:ident($($argument:ty),*) $(-> $result:ty)?;)*
        $(? $newer:ident($($newer_argument:ty),*) -> $newer_result:ty;)*) => {
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $(pub $newer: Option<unsafe extern "C" fn($($newer_argument),*) -> $newer_result>,)*
        }

        impl $table {
            pub fn get() -> Result<&'static Self> {
                static TABLE: OnceCell<std::result::Result<$table, libloading::Error>> = OnceCell::new();
                // SAFETY: the library's initialisers are harmless, and each field has its symbol's type.
                let table = TABLE.get_or_init(|| unsafe {
                    let library = &*Box::leak(Box::new(libloading::Library::new($file)?));
                    Ok(Self {
                        $($name: *library.get(concat!(stringify!($name), "\0").as_bytes())?,)*
                        $($newer: library.get(concat!(stringify!($newer), "\0").as_bytes()).ok().map(|call| *call),)*
                    })
                });
                table.as_ref().map_err(|error| Status::Unreachable.because(format!("{error}; install {}", $package)))
            }
        }
    };
}

library! { Ibverbs = "libibverbs.so.1", "libibverbs":
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_fork_init() -> c_int;
    ibv_free_device_list(*mut *mut ibv_device);
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
    ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
    ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    ibv_ack_async_event(*mut ibv_async_event);
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(*mut ibv_cq, u32);
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
    ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
    ibv_destroy_ah(*mut ibv_ah) -> c_int;
    ? ibv_qp_to_qp_ex(*mut ibv_qp) -> *mut ibv_qp_ex;
    ? ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, u32) -> *mut ibv_mr;
    ? ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
}

library! { Rdmacm = "librdmacm.so.1", "librdmacm":
    rdma_create_event_channel() -> *mut rdma_event_channel;
    rdma_destroy_event_channel(*mut rdma_event_channel);
    rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, rdma_port_space) -> c_int;
    rdma_destroy_id(*mut rdma_cm_id) -> c_int;
    rdma_set_option(*mut rdma_cm_id, c_int, c_int, *mut c_void, usize) -> c_int;
    rdma_bind_addr(*mut rdma_cm_id, *const sockaddr) -> c_int;
    rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
    rdma_get_src_port(*mut rdma_cm_id) -> u16;
    rdma_resolve_addr(*mut rdma_cm_id, *const sockaddr, *const sockaddr, c_int) -> c_int;
    rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
    rdma_connect(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    rdma_accept(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    rdma_reject(*mut rdma_cm_id, *const c_void, u8) -> c_int;
    rdma_disconnect(*mut rdma_cm_id) -> c_int;
    rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
    rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
    rdma_event_str(rdma_cm_event_type) -> *const c_char;
}

/// `doing` completes "cannot ...". Adapters pin their queues too, so any call can run into the limit on that.
#[cold]
pub fn failed(doing: &str, code: c_int) -> Error {
    let errno = Errno::from_raw_os_error(if (1..4096).contains(&code) { code } else { libc::EIO });
    match (errno, pin_limit()) {
        (Errno::NOMEM | Errno::PERM, Some(limit)) => {
            too_little_may_be_pinned(limit).within(format_args!("cannot {doing}"))
        }
        // Intel's driver says the first when it has run out of something, and NVIDIA's firmware may say the second.
        (Errno::OVERFLOW | Errno::AGAIN, _) => {
            Status::NoMemory.because(format!("cannot {doing}: the adapter has no more ({errno})"))
        }
        _ => Error::system(doing, errno),
    }
}

pub fn clear_errno() {
    // SAFETY: each thread has its own, for as long as it lives.
    unsafe { *libc::__errno_location() = 0 };
}

pub fn errno() -> c_int {
    std::io::Error::last_os_error().raw_os_error().unwrap_or(0)
}

pub fn created<T>(object: *mut T, doing: &str) -> Result<*mut T> {
    NonNull::new(object).map(NonNull::as_ptr).ok_or_else(|| failed(doing, errno()))
}

/// Some calls return the error's number, and some -1 with `errno` set.
#[inline(always)]
pub fn succeeded(result: c_int, doing: &str) -> Result<()> {
    #[cold]
    fn failure(result: c_int, doing: &str) -> Error {
        failed(doing, if result == -1 { errno() } else { result.abs() })
    }
    if result == 0 { Ok(()) } else { Err(failure(result, doing)) }
}
