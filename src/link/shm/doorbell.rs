//! The doorbell: one word in which senders whose queues are not being polled set a bit to say that they have written.
//! Beside it is the count of the receiver's sleeping threads.
//!
//! Ringing is a single atomic step, so a sender that stops or dies at any moment leaves nothing half done.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, SeqCst};

/// The words are behind methods so that loom can stand in for them.
pub trait Doorbell {
    fn set_bits(&self, bits: u64, order: Ordering);
    fn bits(&self, order: Ordering) -> u64;
    fn clear_bits(&self, order: Ordering) -> u64;
    fn sleepers(&self, order: Ordering) -> u32;
    fn add_sleepers(&self, count: i32, order: Ordering);
    fn fence(&self);

    /// Returns whether sleepers must be woken.
    #[inline]
    fn ring(&self, bit: u32) -> bool {
        self.set_bits(1 << (bit % u64::BITS), SeqCst);
        self.fence();
        self.sleepers(Relaxed) != 0
    }

    #[inline(always)]
    fn is_ringing(&self) -> bool {
        self.bits(Relaxed) != 0
    }

    /// Takes and clears the bits. The caller then sees all that the senders wrote before they set them.
    fn take_rings(&self) -> u64 {
        self.clear_bits(Acquire)
    }

    /// Counts the caller as asleep. Either its next look at the bits sees a ring, or that ring's sender wakes it.
    fn add_sleeper(&self) {
        self.add_sleepers(1, Relaxed);
        self.fence();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use loom::sync::Arc;
    use loom::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, fence};

    #[derive(Clone, Copy, Default, PartialEq)]
    enum Flaw {
        #[default]
        None,
        NoFence,
        WeakRing,
    }

    #[derive(Default)]
    struct Modelled {
        bits: AtomicU64,
        sleepers: AtomicU32,
        /// Stands for each sender's slot.
        written: [AtomicBool; 2],
        flaw: Flaw,
    }

    impl Doorbell for Modelled {
        fn set_bits(&self, bits: u64, order: Ordering) {
            self.bits.fetch_or(bits, if self.flaw == Flaw::WeakRing { Relaxed } else { order });
        }

        fn bits(&self, order: Ordering) -> u64 {
            self.bits.load(order)
        }

        fn clear_bits(&self, order: Ordering) -> u64 {
            self.bits.swap(0, order)
        }

        fn sleepers(&self, order: Ordering) -> u32 {
            self.sleepers.load(order)
        }

        fn add_sleepers(&self, count: i32, order: Ordering) {
            self.sleepers.fetch_add(count as u32, order);
        }

        fn fence(&self) {
            if self.flaw != Flaw::NoFence {
                fence(SeqCst);
            }
        }
    }

    /// Two senders write and ring while the receiver takes its last look before a sleep.
    fn model(flaw: Flaw) {
        loom::model(move || {
            let bell = Arc::new(Modelled { flaw, ..Modelled::default() });
            let senders = [0, 1].map(|sender| {
                let bell = bell.clone();
                loom::thread::spawn(move || {
                    bell.written[sender].store(true, Relaxed);
                    bell.ring(sender as u32)
                })
            });
            bell.add_sleeper();
            let rings = if bell.is_ringing() { bell.take_rings() } else { 0 };
            let has_rung = |sender: usize| rings >> sender & 1 == 1;
            assert!((0..2).all(|sender| !has_rung(sender) || bell.written[sender].load(Relaxed)), "a ring came early");
            for (sender, thread) in senders.into_iter().enumerate() {
                assert!(thread.join().unwrap() || has_rung(sender), "a fragment was slept through");
            }
        });
    }

    #[test]
    fn every_fragment_is_seen_or_wakes_the_receiver() {
        model(Flaw::None);
    }

    #[test]
    #[should_panic(expected = "slept through")]
    fn loom_catches_a_missing_fence() {
        model(Flaw::NoFence);
    }

    #[test]
    #[should_panic(expected = "came early")]
    fn loom_catches_a_ring_that_overtakes_its_fragment() {
        model(Flaw::WeakRing);
    }
}
