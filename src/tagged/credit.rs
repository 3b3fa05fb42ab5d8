//! Byte credits, which bound the data that a receiver may have to hold for unexpected messages.
//!
//! Every sender starts with a little. The rest of the limit is a pool: a share grows with use, or when its sender asks,
//! and shrinks as the pool runs low. A sender that has asked in vain sends requests without data.

/// An eighth of the limit is kept back for the first credits of this many senders, unless more are expected.
const FEWEST_SENDERS: usize = 512;
const LARGEST_FIRST_CREDIT: usize = 16 << 10;
/// More than this is never in flight to a receiver that keeps up.
const LARGEST_IDLE_SHARE: usize = 1 << 20;

pub struct Pool {
    first_credit: usize,
    kept_back: usize,
    size: usize,
    /// Negative while first credits reach into what was kept back.
    spare: isize,
    /// What has been lent beyond `size`. Credit that comes back pays this off first.
    overdrawn: usize,
}

/// A receiver's account of one sender.
pub struct Share {
    /// The sender's credit, its data in flight and held, and what is due.
    total: usize,
    due: usize,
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

    /// What is still held comes back by `take_back`.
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

    /// Notes data that needs no more holding. Returns whether it is time for `settle`.
    #[inline(always)]
    pub fn release(share: &mut Share, bytes: usize) -> bool {
        share.due += bytes;
        share.due > share.total / 4 || share.due >= LARGEST_IDLE_SHARE
    }

    /// Moves a share towards what is fair, and gives the credit that must now be sent.
    #[must_use]
    pub fn settle(&mut self, share: &mut Share) -> usize {
        let fair = self.fair_share();
        // A sender whose limit is larger than ours starts with more than we think.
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
    /// Until the receiver shows that it is receiving again.
    Refused,
}
