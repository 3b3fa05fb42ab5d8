//! Copying straight from or to another process, which the kernel may refuse at any time.
#![allow(unsafe_code)]

use crate::base::span::Span;
use crate::link::Direction;
use std::io;

/// Moves all of `local`. `pid` must be as this process sees it.
pub fn copy(pid: libc::pid_t, way: Direction, mut local: Span, mut remote: u64) -> io::Result<()> {
    let system_call = match way {
        Direction::Put => libc::process_vm_writev,
        Direction::Get => libc::process_vm_readv,
    };
    while local.len() > 0 {
        let here = libc::iovec { iov_base: local.start().cast(), iov_len: local.len() };
        let there = libc::iovec { iov_base: std::ptr::without_provenance_mut(remote as usize), iov_len: local.len() };
        // SAFETY: the local span was vouched for, and the kernel checks the remote range.
        let moved = unsafe { system_call(pid, &here, 1, &there, 1, 0) };
        if moved <= 0 {
            return Err(io::Error::last_os_error());
        }
        local = local.skip(moved as usize);
        remote += moved as u64;
    }
    Ok(())
}
