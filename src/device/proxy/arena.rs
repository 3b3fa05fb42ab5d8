//! The one file that a client and the daemon both map: a few words, two rings, and then all of the client's buffers.
//!
//! Its size is sealed, so nothing that a client does to it can make the daemon fault.
#![allow(unsafe_code)]

use super::ring::{Consumer, Producer, RING_BYTES};
use crate::base::error::{Error, Result, Status};
use crate::base::span::Span;
use crate::base::storage::MappedFile;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::Advice;
use std::collections::BTreeMap;
use std::os::fd::OwnedFd;

/// Each word has two cache lines to itself.
const REQUESTS_TAKEN: usize = 0;
const ANSWERS_TAKEN: usize = 128;
const ASLEEP: usize = 256;
const ARMING: usize = 384;
/// A multiple of every page size.
const RINGS: usize = 64 << 10;
const BUFFERS: usize = RINGS + 2 * RING_BYTES;

pub struct Arena(MappedFile);

impl Arena {
    pub fn create(buffer_bytes: usize) -> Result<(Self, OwnedFd)> {
        let failed = |errno| Error::system("create shared memory", errno);
        let file = rustix::fs::memfd_create(c"ferrule-proxy", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
            .map_err(failed)?;
        rustix::fs::ftruncate(&file, (BUFFERS + buffer_bytes) as u64).map_err(failed)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL).map_err(failed)?;
        Ok((Self::attach(&file)?, file))
    }

    pub fn attach(file: &OwnedFd) -> Result<Self> {
        let failed = |errno| Error::system("map shared memory", errno);
        let len = rustix::fs::fstat(file).map_err(failed)?.st_size as usize;
        if len < BUFFERS {
            return Err(Status::Protocol.because("its shared memory is too short"));
        }
        let mapped = MappedFile::new(file, len)?;
        // SAFETY: the pages are ours, and keep their contents.
        let _ = unsafe { rustix::mm::madvise(mapped.span().start().cast(), len, Advice::LinuxDontFork) };
        Ok(Self(mapped))
    }

    fn word(&self, at: usize) -> Span {
        self.0.span().skip(at).take(8)
    }

    /// Not 0 while the daemon must be woken for a request.
    pub fn asleep(&self) -> Span {
        self.word(ASLEEP)
    }

    /// See `records::Arming`.
    pub fn arming(&self) -> Span {
        self.word(ARMING)
    }

    /// The ends that the client has, or the daemon.
    pub fn rings(&self, is_daemon: bool) -> (Producer, Consumer) {
        let ring = |at: usize| {
            (
                self.0.span().skip(RINGS + at * RING_BYTES).take(RING_BYTES),
                self.word([REQUESTS_TAKEN, ANSWERS_TAKEN][at]),
            )
        };
        (Producer::new(ring(is_daemon.into())), Consumer::new(ring((!is_daemon).into())))
    }

    pub fn buffers(&self) -> Span {
        self.0.span().skip(BUFFERS)
    }

    /// Has the pages placed near the caller.
    pub fn populate(&self, pages: Span) {
        // SAFETY: they are in the mapping, and keep their contents. Older kernels leave it to the first use.
        let _ = unsafe { rustix::mm::madvise(pages.start().cast(), pages.len(), Advice::LinuxPopulateWrite) };
    }

    /// Gives the pages back to the kernel, which leaves them zero.
    pub fn clear(&self, pages: Span) {
        // SAFETY: they are in the mapping, and their user has finished with them.
        if unsafe { rustix::mm::madvise(pages.start().cast(), pages.len(), Advice::LinuxRemove) }.is_err() {
            pages.zero();
        }
    }
}

/// The parts of the buffers that are not in use: their lengths by their offsets.
pub struct Gaps(BTreeMap<usize, usize>);

impl Gaps {
    pub fn new(len: usize) -> Self {
        Self([(0, len)].into())
    }

    pub fn take(&mut self, len: usize) -> Option<usize> {
        let (&offset, &gap) = self.0.iter().find(|&(_, &gap)| gap >= len)?;
        self.0.remove(&offset);
        self.0.extend((gap > len).then_some((offset + len, gap - len)));
        Some(offset)
    }

    pub fn give_back(&mut self, offset: usize, len: usize) {
        let len = len + self.0.remove(&(offset + len)).unwrap_or(0);
        match self.0.range_mut(..offset).next_back().filter(|(start, gap)| **start + **gap == offset) {
            Some((_, gap)) => *gap += len,
            None => _ = self.0.insert(offset, len),
        }
    }
}
