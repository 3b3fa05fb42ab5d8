//! The memory of `MPI_Win_allocate`. The ranks of a host have theirs in one segment, which all of them map.

use crate::base::error::{Result, Status};
use crate::base::span::Span;
use crate::engine::{Engine, SharedMemory, Ticket};
use crate::memory::report_release;
use crate::transport::Endpoint;
use crate::window::{Backing, CONTROL_BYTES};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Two parts share no pair of cache lines, which processors fetch together.
const LEAST_ALIGNMENT: usize = 128;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Wish {
    /// Ranks that differ in this cannot share memory.
    host: u64,
    len: usize,
    alignment: usize,
}

impl Wish {
    /// A part that fills a page gets pages of its own, which lie in the NUMA domain of whoever first writes to them.
    pub fn new(engine: &Engine, len: usize, alignment: usize) -> Self {
        let page = rustix::param::page_size();
        let alignment = alignment.max(if len >= page { page } else { LEAST_ALIGNMENT }).next_power_of_two();
        Self { host: engine.address.place.boot, len, alignment }
    }
}

/// The ranks that may share a segment with this one, and where each has its room in it.
pub struct Neighbourhood {
    /// By slot. The first makes the segment.
    pub ranks: Vec<usize>,
    starts: Vec<usize>,
    len: usize,
}

impl Neighbourhood {
    /// There is none for a rank that is alone on its host, or whose neighbours want more than can be addressed.
    pub fn of(own: usize, wishes: &[Wish]) -> Option<Self> {
        let ranks: Vec<_> = (0..wishes.len()).filter(|&rank| wishes[rank].host == wishes[own].host).collect();
        let (mut len, mut starts, page) = (ranks.len() * CONTROL_BYTES, Vec::new(), rustix::param::page_size());
        for &Wish { len: wanted, alignment, .. } in ranks.iter().map(|&rank| &wishes[rank]) {
            // Each rank maps the segment at another address, so only it can find an alignment beyond a page.
            let start = len.checked_next_multiple_of(alignment.min(page))?;
            len = start.checked_add(wanted)?.checked_add(alignment.saturating_sub(page))?;
            starts.push(start);
        }
        (2..usize::from(u16::MAX)).contains(&ranks.len()).then_some(Self { ranks, starts, len })
    }

    pub fn create(&self, engine: &Engine) -> Result<SharedMemory> {
        let segment = engine.create_shared(self.len)?;
        segment.populate(0..self.ranks.len() * CONTROL_BYTES).map(|()| segment)
    }

    pub fn attach(&self, engine: &Engine, leader: Endpoint, ticket: &Ticket) -> Result<SharedMemory> {
        let segment = engine.attach_shared(leader, ticket)?;
        if segment.span().len() == self.len {
            Ok(segment)
        } else {
            Err(Status::Protocol.because("the segment has another size"))
        }
    }

    pub fn allocation(&self, segment: SharedMemory, own: usize, wish: Wish) -> Allocation {
        let slot = self.ranks.binary_search(&own).expect("a rank is its own neighbour");
        let room = segment.span().skip(self.starts[slot]);
        let memory = room.skip(room.start().align_offset(wish.alignment)).take(wish.len);
        Allocation { memory, shared: Some((segment, slot as u16, self.ranks.len())) }
    }
}

pub struct Allocation {
    pub memory: Span,
    /// The segment, this rank's slot, and how many slots there are.
    shared: Option<(SharedMemory, u16, usize)>,
}

impl Allocation {
    pub fn private(Wish { len, alignment, .. }: Wish) -> Option<Self> {
        let mut start = std::ptr::null_mut();
        // SAFETY: the memory lasts until this is dropped, which is after its window has been closed.
        unsafe {
            (libc::posix_memalign(&mut start, alignment, len.max(1)) == 0)
                .then(|| Self { memory: Span::new(start.cast(), len), shared: None })
        }
    }

    pub fn backing(&self) -> Backing {
        let Some((segment, slot, slots)) = &self.shared else { return Backing::Own(self.memory) };
        Backing::Shared {
            own: self.memory,
            segment: segment.span(),
            controls: segment.span().take(slots * CONTROL_BYTES),
            slot: *slot,
        }
    }

    /// Where the memory begins in the segment, if it lies in one.
    pub fn start(&self) -> Option<usize> {
        self.shared.as_ref().map(|(segment, ..)| self.memory.start().addr() - segment.span().start().addr())
    }

    /// For when all neighbours have mapped the segment.
    pub fn close_ticket(&mut self) {
        self.shared.iter_mut().for_each(|(segment, ..)| segment.close_ticket());
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        match &self.shared {
            // Open MPI's hooks do not see the segment go, and a later one may get its addresses.
            Some((segment, ..)) => report_release(segment.span().start().addr(), segment.span().len()),
            // SAFETY: it came from `posix_memalign`.
            None => unsafe { libc::free(self.memory.start().cast()) },
        }
    }
}
