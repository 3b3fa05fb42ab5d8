//! Byte credits, which bound the data that a receiver may have to hold for unexpected messages.
//!
//! Every sender starts with a little credit. The rest of `unexpected_limit` is a pool. A sender's share of it grows
//! with use or when the sender asks, and shrinks as the pool runs low. A sender that is refused credit falls back on
//! rendezvous, and sends no data until the receive is posted.

/// An eighth of the limit is kept back for the first credits of this many senders, unless more are expected.
const FEWEST_SENDERS: usize = 512;
const LARGEST_FIRST_CREDIT: usize = 16 << 10;
/// The most that a share grows to without being asked. A receiver that keeps up never has more than this in flight.
const LARGEST_IDLE_SHARE: usize = 1 << 20;

pub struct Pool {
    first_credit: usize,
    kept_back: usize,
    size: usize,
    /// What no sender has been given. It is negative while initial credits reach into `kept_back`.
    spare: isize,
    /// What has been lent beyond `size`. Credit that comes back pays this off first.
    overdrawn: usize,
}

/// A receiver's account of one sender.
pub struct Share {
    /// The sum of the sender's unused credit, its data in flight, its data that we hold, and `due`.
    total: usize,
    /// Credit that is free again, but has not been sent back yet.
    due: usize,
    /// The bytes of the sender's unexpected messages.
    pub held: usize,
}

impl Pool {
    pub fn new(limit: usize) -> Self {
        let (kept_back, size) = (limit / 8, limit - limit / 8);
        let first_credit = (kept_back / FEWEST_SENDERS).min(LARGEST_FIRST_CREDIT);
        Self { first_credit, kept_back, size, spare: size as isize, overdrawn: 0 }
    }

    pub fn expect_senders(&mut self, count: usize) {
        self.first_credit = self.first_credit.min(self.kept_back / count.max(1));
    }

    pub fn first_credit(&self) -> usize {
        self.first_credit
    }

    pub fn open_share(&mut self) -> Share {
        self.spare -= self.first_credit as isize;
        Share { total: self.first_credit, due: 0, held: 0 }
    }

    /// Returns a lost sender's share to the pool. The part that unexpected messages hold follows through `take_back`.
    pub fn close_share(&mut self, share: &Share) {
        self.take_back(share.total.saturating_sub(share.held));
    }

    pub fn take_back(&mut self, bytes: usize) {
        let repaid = bytes.min(self.overdrawn);
        self.overdrawn -= repaid;
        self.spare = (self.spare + (bytes - repaid) as isize).min(self.size as isize);
    }

    pub fn overdraw(&mut self, bytes: usize) {
        (self.spare, self.overdrawn) = (self.spare + bytes as isize, self.overdrawn + bytes);
    }

    /// Charges the pool with data that its sender had no credit for. Returns whether the pool had that much.
    #[must_use]
    pub fn cover(&mut self, share: &mut Share, bytes: usize) -> bool {
        let is_covered = bytes <= self.spare();
        if is_covered {
            self.spare -= bytes as isize;
            (share.total, share.held) = (share.total + bytes, share.held + bytes);
        }
        is_covered
    }

    fn spare(&self) -> usize {
        self.spare.max(0) as usize
    }

    fn fair_share(&self) -> usize {
        (self.spare() / 48).min(LARGEST_IDLE_SHARE).max(self.first_credit)
    }

    fn add(&mut self, share: &mut Share, bytes: usize) {
        self.spare -= bytes as isize;
        (share.total, share.due) = (share.total + bytes, share.due + bytes);
    }

    /// Notes that this much of a sender's data has been delivered. Returns whether it is time for `settle`.
    #[inline(always)]
    pub fn release(share: &mut Share, bytes: usize) -> bool {
        share.due += bytes;
        share.due > share.total / 4 || share.due >= LARGEST_IDLE_SHARE
    }

    /// Moves a share towards what is fair, and gives the credit that must now be sent.
    #[must_use]
    pub fn settle(&mut self, share: &mut Share) -> usize {
        let fair = self.fair_share();
        // A sender with a larger `unexpected_limit` than ours starts with more credit than its share shows.
        share.due = share.due.min(share.total);
        if share.total > fair {
            let surplus = share.due.min(share.total - fair);
            (share.total, share.due) = (share.total - surplus, share.due - surplus);
            self.take_back(surplus);
        } else {
            self.add(share, (fair - share.total).min(share.total).min(self.spare()));
        }
        std::mem::take(&mut share.due)
    }

    /// Gives the credit for a sender that lacks `wanted`, or nothing if the pool has too little.
    #[must_use]
    pub fn answer(&mut self, share: &mut Share, wanted: usize) -> Option<usize> {
        let needed = Some(wanted.saturating_sub(share.due)).filter(|&needed| needed <= self.spare())?;
        let generous = (share.total + 2 * needed).min(self.fair_share());
        self.add(share, needed.max(generous).min(self.spare()));
        Some(std::mem::take(&mut share.due))
    }
}

/// What a sender may do when it lacks credit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    MayAsk,
    Waiting,
    /// The sender has been refused, and does not ask again until the receiver shows that it is receiving.
    Refused,
}
