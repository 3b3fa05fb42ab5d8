//! One lane in one direction over unreliable datagrams: numbering, acknowledgement and go-back-N.

use crate::base::settings::LARGEST_FRAGMENT;
use crate::link::rdma::wire::datagram::Part;
use std::collections::VecDeque;
use std::time::Duration;

/// The most segments in flight.
const WINDOW: usize = 16;
/// Acknowledgements come this often, so that the window never closes for want of one.
const ACK_EVERY: u8 = WINDOW as u8 / 4;
/// Numbers start just below their wrap, so that all but the shortest traffic tests it.
const FIRST_NUMBER: u32 = u32::MAX - 20;
const FIRST_TIMEOUT: Duration = Duration::from_millis(20);
const LONGEST_TIMEOUT: Duration = Duration::from_millis(640);

pub struct SendChannel {
    /// The parts to send, from the oldest that is not acknowledged, which has the number `first`.
    pub parts: VecDeque<Part>,
    first: u32,
    /// How many parts have been sent since the last go-back, and how many have ever been sent.
    sent: u8,
    ever_sent: u8,
    /// How often the timer has run out since anything new was acknowledged.
    pub timeouts: u8,
    timer: Option<Duration>,
}

impl Default for SendChannel {
    fn default() -> Self {
        Self { parts: VecDeque::new(), first: FIRST_NUMBER, sent: 0, ever_sent: 0, timeouts: 0, timer: None }
    }
}

impl SendChannel {
    pub fn is_full(&self) -> bool {
        self.parts.len() >= 2 * WINDOW
    }

    /// Gives the next part to send, with its number and whether it has gone before. After a timeout only one part goes,
    /// until that is answered.
    pub fn next(&self) -> Option<(u32, &Part, bool)> {
        let window = if self.timeouts > 0 { 1 } else { WINDOW };
        let part = self.parts.get(self.sent.into()).filter(|_| usize::from(self.sent) < window)?;
        Some((self.first.wrapping_add(self.sent.into()), part, self.sent < self.ever_sent))
    }

    pub fn note_sent(&mut self) {
        self.sent += 1;
        self.ever_sent = self.ever_sent.max(self.sent);
    }

    /// Takes the number that the peer expects next. Returns the bytes that this frees.
    pub fn take_ack(&mut self, expected: u32, is_missing: bool) -> usize {
        // An old one has been overtaken.
        let Some(count) = u8::try_from(expected.wrapping_sub(self.first)).ok().filter(|&count| count <= self.ever_sent)
        else {
            return 0;
        };
        if count > 0 || is_missing {
            (self.timeouts, self.timer) = (0, None);
        }
        (self.first, self.ever_sent) = (expected, self.ever_sent - count);
        self.sent = if is_missing { 0 } else { self.sent.saturating_sub(count) };
        self.parts.drain(..usize::from(count)).map(|part| part.bytes.len()).sum()
    }

    /// Goes back to the oldest part if that has waited too long, and returns whether it had. The timer starts here,
    /// where `now` is fresh.
    pub fn check_timer(&mut self, now: Duration) -> bool {
        let timeout = (FIRST_TIMEOUT * (1 << self.timeouts.min(8))).min(LONGEST_TIMEOUT);
        let is_late = self.ever_sent > 0 && now >= *self.timer.get_or_insert(now) + timeout;
        if is_late {
            (self.sent, self.timeouts, self.timer) = (0, self.timeouts.checked_add(1).unwrap_or(128), Some(now));
        }
        is_late
    }
}

pub struct ReceiveChannel {
    pub expected: u32,
    pub partial: Vec<u8>,
    unacknowledged: u8,
    /// Whether the peer has been told that the expected part is missing, or is about to be.
    has_complained: bool,
    pub complains: bool,
}

impl Default for ReceiveChannel {
    fn default() -> Self {
        Self { expected: FIRST_NUMBER, partial: Vec::new(), unacknowledged: 0, has_complained: false, complains: false }
    }
}

impl ReceiveChannel {
    /// Whether this is the expected part. If not, an answer is due unless the gap has been reported.
    pub fn is_next(&mut self, number: u32) -> bool {
        let ahead = number.wrapping_sub(self.expected) as i32;
        if ahead < 0 {
            self.unacknowledged = ACK_EVERY;
        } else if ahead > 0 {
            self.complains |= !std::mem::replace(&mut self.has_complained, true);
        }
        ahead == 0
    }

    /// Notes that the expected part was dropped for lack of room. The parts behind it must not cause a resend before
    /// there is room.
    pub fn refuse(&mut self) {
        (self.has_complained, self.unacknowledged) = (true, ACK_EVERY);
    }

    /// Takes the expected part. Gives `None` if that makes its fragment too long.
    pub fn take(&mut self, bytes: &[u8]) -> Option<()> {
        (self.expected, self.has_complained) = (self.expected.wrapping_add(1), false);
        self.unacknowledged = self.unacknowledged.saturating_add(1);
        (self.partial.len() + bytes.len() <= LARGEST_FRAGMENT).then(|| self.partial.extend(bytes))
    }

    pub fn owes_answer(&self) -> bool {
        self.complains || self.unacknowledged > 0
    }

    pub fn must_answer_now(&self) -> bool {
        self.complains || self.unacknowledged >= ACK_EVERY
    }

    pub fn note_answered(&mut self) {
        (self.complains, self.unacknowledged) = (false, 0);
    }
}
