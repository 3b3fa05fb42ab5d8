//! The ids that work requests carry, by which their completions find their owner.

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Send,
    OwnBuffer,
    SharedBuffer,
    /// A send on a further rail. The id then holds the rail's number in place of a queue pair's.
    Rail,
}

/// From the top: the peer (27 bits; for a shared buffer, the adapter), the origin (2), the queue pair (3) and a number
/// (32), which is a buffer's index, or the count of requests posted on the queue pair.
#[derive(Clone, Copy)]
pub struct WorkId(pub u64);

impl WorkId {
    pub fn base(owner: usize, origin: Origin, qp: usize) -> Self {
        Self((owner as u64) << 37 | (origin as u64) << 35 | (qp as u64) << 32)
    }

    #[inline(always)]
    pub fn with(self, number: u32) -> u64 {
        self.0 | u64::from(number)
    }

    pub fn owner(self) -> usize {
        (self.0 >> 37) as usize
    }

    pub fn origin(self) -> Origin {
        [Origin::Send, Origin::OwnBuffer, Origin::SharedBuffer, Origin::Rail][(self.0 >> 35) as usize & 3]
    }

    pub fn qp(self) -> usize {
        (self.0 >> 32) as usize & 7
    }

    pub fn number(self) -> u32 {
        self.0 as u32
    }
}
