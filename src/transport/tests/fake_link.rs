//! A link that is a pair of short queues, and a clock that the test moves.

use crate::base::clock::Clock;
use crate::base::error::{Result, Status};
use crate::base::fuzz::Input;
use crate::base::span::Span;
use crate::base::ticker::TICK;
use crate::link::address::Address;
use crate::link::region::RegionHandle;
use crate::link::{Destination, Direction, Fragment, Lane, Lifecycle, Messaging, Notice, PeerIndex, RemoteMemory, Run};
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

#[derive(Clone, Default)]
pub struct FakeClock(pub Rc<Cell<Duration>>);

impl Clock for FakeClock {
    fn now(&self) -> Duration {
        self.0.get()
    }
}

/// It is `Ticker` on such a clock.
#[derive(Clone, Default)]
pub struct FakeTicker {
    pub clock: FakeClock,
    pub due: Rc<Cell<Option<Duration>>>,
}

impl FakeTicker {
    pub fn arm(&self) {
        self.due.set(self.due.get().or(Some(self.clock.now() + TICK)));
    }

    pub fn take_tick(&self) -> bool {
        self.due.get().is_some_and(|due| due <= self.clock.now()) && self.due.take().is_some()
    }
}

pub type Queues = Rc<RefCell<[VecDeque<(u16, Vec<u8>)>; 2]>>;

/// Its only peer has index 0.
#[derive(Default)]
pub struct FakeLink {
    pub outgoing: Queues,
    pub incoming: Queues,
    pub capacity: usize,
    /// Transfers of at least this size are copied directly.
    pub direct_from: Option<usize>,
    pub fetches: bool,
    pub notices: VecDeque<Notice>,
    pub nudges: usize,
    pub ticker: FakeTicker,
    /// Addresses with a higher id than this are refused.
    pub last_reached: Option<u64>,
}

impl FakeLink {
    /// Damages, repeats, drops, delays or invents a fragment that is on its way to this end.
    pub fn tamper(&self, input: &mut Input<'_>) {
        let queue = &mut self.incoming.borrow_mut()[input.below(2)];
        let at = input.below(queue.len().max(1));
        let (mut tag, mut bytes) = queue.remove(at).unwrap_or_default();
        match input.below(8) {
            7 => return,
            6 => return queue.push_back((tag, bytes)),
            5 => queue.push_back((tag, bytes.clone())),
            4 => tag = input.pick(&[0, 1, 2, 3, 4, 5, 6, 7, 0xff, 0x1ff]),
            _ => input.damage(&mut bytes),
        }
        queue.insert(at, (tag, bytes));
    }
}

fn view(bytes: &[u8]) -> Span {
    // SAFETY: a queued fragment stays where it is until it is released.
    unsafe { Span::new(bytes.as_ptr(), bytes.len()) }
}

impl Messaging for FakeLink {
    fn send(&mut self, to: Destination<'_>, tag: u16, len: usize, fill: impl FnOnce(Span)) -> Result<bool> {
        let queue = &mut self.outgoing.borrow_mut()[to.lane as usize];
        let has_room = queue.len() < self.capacity;
        if has_room {
            let mut bytes = vec![0; len];
            // SAFETY: the vector outlives the span.
            fill(unsafe { Span::new(bytes.as_mut_ptr(), len) });
            queue.push_back((tag, bytes));
        }
        Ok(has_room)
    }

    fn send_quickly(&mut self, peer: PeerIndex, lane: Lane, tag: u16, [first, second]: [Span; 2]) -> bool {
        let to = Destination { peer, address: &crate::link::address::tests::example(0), lane };
        let len = first.len() + second.len();
        len <= crate::link::LARGEST_QUICK_FRAGMENT
            && self.send(to, tag, len, |room| _ = room.append(first).append(second)).unwrap()
    }

    fn has_fragment(&mut self, lane: Lane) -> bool {
        !self.incoming.borrow()[lane as usize].is_empty()
    }

    fn receive(&mut self, lane: Lane) -> Option<Fragment> {
        self.incoming.borrow()[lane as usize].front().map(|(tag, bytes)| Fragment {
            peer: 0,
            tag: *tag,
            data: view(bytes),
        })
    }

    fn release(&mut self, lane: Lane) {
        self.incoming.borrow_mut()[lane as usize].pop_front();
    }

    fn holds_message_from(&self, _: PeerIndex) -> bool {
        !self.incoming.borrow()[Lane::Messages as usize].is_empty()
    }

    fn is_drained(&self, _: Lane) -> bool {
        false
    }

    fn receive_alike(&mut self, _: Lane, _: u16, _: &mut Run) {}
}

impl RemoteMemory for FakeLink {
    fn may_copy_directly(&self, _: PeerIndex, _: usize) -> bool {
        self.direct_from.is_some()
    }

    fn copy_directly(&mut self, _: PeerIndex, way: Direction, local: Span, at: u64, _: &RegionHandle) -> bool {
        let direct = self.direct_from.is_some_and(|least| local.len() >= least);
        // SAFETY: both ends are in this process, and the tests' regions live for ever.
        let remote = unsafe { Span::new(std::ptr::with_exposed_provenance(at as usize), local.len()) };
        match way {
            Direction::Put if direct => _ = remote.append(local),
            Direction::Get if direct => _ = local.append(remote),
            _ => {}
        }
        direct
    }

    fn fetch_directly(&mut self, _: PeerIndex, room: Span, from: u64) -> bool {
        if self.fetches {
            // SAFETY: both ends are in this process, and the tests' buffers live for ever.
            room.append(unsafe { Span::new(std::ptr::with_exposed_provenance(from as usize), room.len()) });
        }
        self.fetches
    }

    fn expose(&mut self, _: &mut RegionHandle, _: Span, _: Option<Destination<'_>>) {}

    fn conceal(&mut self, _: u32) {}
}

impl Lifecycle for FakeLink {
    fn reaches(&mut self, address: &Address) -> Result<bool> {
        if self.last_reached.is_some_and(|last| address.id > last) { Err(Status::Unreachable.into()) } else { Ok(true) }
    }

    fn knows(&self, _: PeerIndex) -> bool {
        false
    }

    fn describe(&self, _: PeerIndex, _: &Address) -> String {
        "fake".into()
    }

    fn nudge(&mut self, _: PeerIndex) {
        self.nudges += 1;
    }

    fn next_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.incoming.borrow().iter().all(VecDeque::is_empty)
    }

    fn request_maintenance(&mut self) {
        self.ticker.arm();
    }

    fn needs_maintenance(&self) -> bool {
        false
    }

    fn give_up(&mut self, _: PeerIndex, _: &Address) {}

    fn maintain(&mut self, _: Duration) {}
}
