//! Ranks as threads, of which a seeded scheduler runs one at a time. A rank that waits sleeps at once and without a time
//! limit, so a missed wake-up shows as a deadlock. The caller's thread takes turns too, in which it moves the messages.

use super::wires::{Synchronous, Transfer, Wires};
use crate::base::error::Result;
use crate::base::span::Span;
use crate::base::storage::Storage;
use crate::collective::{Budget, Card, Domain, Memory, Network, Roster, Team, Waiting};
use parking_lot::{Condvar, Mutex, MutexGuard};
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Event {
    /// A host, and an offset in its segment.
    Word(u64, usize),
    /// The end of one of this rank's transfers.
    Transfer(usize),
}

#[derive(Clone, Copy, Default)]
struct Word {
    value: u64,
    writer: usize,
    /// The writer's depth at the store.
    depth: u32,
}

#[derive(Default)]
struct State {
    random: fastrand::Rng,
    running: usize,
    ready: Vec<usize>,
    asleep: HashMap<Event, Vec<usize>>,
    has_failed: bool,
    words: HashMap<Event, Word>,
    segments: HashMap<u64, Storage>,
    /// The transfers that the wires have not been given yet, and how many of each rank's have not ended.
    unstarted: Vec<Transfer>,
    transfers: HashMap<usize, usize>,
    /// For each rank, the longest chain of transfers between ranks that it has waited for.
    depths: Vec<u32>,
    /// How often a rank has seen a new value from another NUMA node.
    crossings: usize,
    seen: HashMap<(usize, Event), u64>,
    /// Each pair of a rank and another whose words it has read.
    readers: HashSet<(usize, usize)>,
}

impl State {
    fn wake(&mut self, event: Event) {
        self.ready.extend(self.asleep.remove(&event).unwrap_or_default());
    }
}

pub struct Cluster {
    cards: Vec<Card>,
    state: Mutex<State>,
    /// The last is that of the wires.
    turns: Vec<Condvar>,
    /// This rank finds no pages for its bank.
    pub short_of_memory: Option<usize>,
}

#[derive(Clone, Copy)]
pub struct Rank<'a> {
    cluster: &'a Cluster,
    pub number: usize,
    segment: Span,
}

pub type TestTeam<'a> = Team<Rank<'a>, Rank<'a>>;

impl Cluster {
    /// Each rank has its host and its domain.
    pub fn new(seed: u64, places: impl Iterator<Item = (u64, Domain)>) -> Self {
        let cards: Vec<_> = places.map(|(host, domain)| Card { host, domain, sleeps: 1 }).collect();
        let (random, ready, depths) =
            (fastrand::Rng::with_seed(seed), (1..cards.len()).collect(), vec![0; cards.len()]);
        let turns = (0..=cards.len()).map(|_| Condvar::new()).collect();
        Self {
            cards,
            state: Mutex::new(State { random, ready, depths, ..State::default() }),
            turns,
            short_of_memory: None,
        }
    }

    /// Runs the program on every rank, with a budget of so many bytes, and gives the results.
    pub fn run<T: Send>(
        &self,
        budget: impl Fn(usize) -> usize + Sync,
        program: impl Fn(Rank, &mut TestTeam) -> T + Sync,
    ) -> Vec<T> {
        self.run_over(&mut Synchronous::default(), budget, program)
    }

    pub fn run_over<T: Send>(
        &self,
        wires: &mut dyn Wires,
        budget: impl Fn(usize) -> usize + Sync,
        program: impl Fn(Rank, &mut TestTeam) -> T + Sync,
    ) -> Vec<T> {
        let life = |number: usize| {
            let mut rank = Rank { cluster: self, number, segment: Span::EMPTY };
            rank.wait_for_turn(&mut self.state.lock());
            let roster = Roster::gather(&rank, number, self.cards.len(), self.cards[number]).unwrap();
            let create = || Storage::zeroed(TestTeam::segment_len(&roster));
            rank.segment = self.state.lock().segments.entry(rank.host()).or_insert_with(create).span();
            program(rank, &mut Team::new(roster, rank, rank, Box::leak(Box::new(Budget::new(budget(number))))))
        };
        std::thread::scope(|scope| {
            let (life, ranks) = (&life, 0..self.cards.len());
            let threads: Vec<_> = ranks.map(|number| scope.spawn(move || self.contain(|| life(number)))).collect();
            self.contain(|| self.move_messages(wires));
            threads.into_iter().map(|thread| thread.join().expect("no rank fails, and there is no deadlock")).collect()
        })
    }

    /// A thread that ends passes its turn on, and one that fails ends all.
    fn contain<T>(&self, life: impl FnOnce() -> T) -> T {
        let outcome = catch_unwind(AssertUnwindSafe(life));
        let mut state = self.state.lock();
        state.has_failed |= outcome.is_err();
        self.pass_turn(&mut state);
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }

    fn move_messages(&self, wires: &mut dyn Wires) {
        let (mut state, own) = (self.state.lock(), self.cards.len());
        loop {
            self.turns[own].wait_while(&mut state, |state| state.running != own && !state.has_failed);
            state.unstarted.drain(..).for_each(|transfer| wires.start(transfer));
            if state.has_failed || state.ready.is_empty() && state.asleep.is_empty() {
                return;
            }
            let ended = if state.transfers.is_empty() { vec![] } else { wires.advance(state.ready.is_empty()) };
            assert!(!ended.is_empty() || !state.ready.is_empty(), "the ranks wait for one another");
            for rank in ended {
                let left = state.transfers.remove(&rank).unwrap() - 1;
                state.transfers.extend((left > 0).then_some((rank, left)));
                state.wake(Event::Transfer(rank));
            }
            self.pass_turn(&mut state);
        }
    }

    fn pass_turn(&self, state: &mut State) {
        if state.has_failed {
            return self.turns.iter().for_each(|turn| _ = turn.notify_one());
        }
        let needs_the_wires = state.ready.is_empty() || !state.transfers.is_empty();
        let choice = state.random.usize(..state.ready.len() + usize::from(needs_the_wires));
        state.running = if choice < state.ready.len() { state.ready.swap_remove(choice) } else { self.cards.len() };
        self.turns[state.running].notify_one();
    }

    pub fn crossings(&self) -> usize {
        self.state.lock().crossings
    }
}

impl Rank<'_> {
    fn host(&self) -> u64 {
        self.cluster.cards[self.number].host
    }

    pub fn depth(&self) -> u32 {
        self.cluster.state.lock().depths[self.number]
    }

    /// How many other ranks this one has polled since it last asked.
    pub fn take_polled(&self) -> usize {
        self.cluster.state.lock().readers.extract_if(|&(reader, _)| reader == self.number).count()
    }

    fn wait_for_turn(&self, state: &mut MutexGuard<State>) {
        self.cluster.turns[self.number].wait_while(state, |state| state.running != self.number && !state.has_failed);
        if state.has_failed {
            resume_unwind(Box::new(()));
        }
    }

    fn sleep_until(&self, state: &mut MutexGuard<State>, event: Event) {
        state.asleep.entry(event).or_default().push(self.number);
        self.cluster.pass_turn(state);
        self.wait_for_turn(state);
    }

    /// Now and then another rank runs first.
    fn enter(&self) -> MutexGuard<'_, State> {
        let mut state = self.cluster.state.lock();
        if state.random.u8(..8) == 0 {
            state.ready.push(self.number);
            self.cluster.pass_turn(&mut state);
            self.wait_for_turn(&mut state);
        }
        state
    }
}

impl Memory for Rank<'_> {
    /// Short buffers give many pieces for few bytes.
    const BUFFER: usize = 1024;

    fn load(&self, word: usize, _: Ordering) -> u64 {
        let (mut state, event) = (self.cluster.state.lock(), Event::Word(self.host(), word));
        let Some(&Word { value, writer, depth }) = state.words.get(&event) else { return 0 };
        state.readers.extend((writer != self.number && word.is_multiple_of(256)).then_some((self.number, writer)));
        // The word after a slot's first comes in the same cache line.
        if writer != self.number
            && word.is_multiple_of(256)
            && state.seen.insert((self.number, event), value) != Some(value)
        {
            let [theirs, ours] = [writer, self.number].map(|rank| self.cluster.cards[rank].domain.node);
            state.crossings += usize::from(theirs != ours);
            state.depths[self.number] = state.depths[self.number].max(depth + 1);
        }
        value
    }

    fn store(&self, word: usize, value: u64, _: Ordering) {
        let mut state = self.enter();
        let depth = state.depths[self.number];
        state.words.insert(Event::Word(self.host(), word), Word { value, writer: self.number, depth });
    }

    fn add(&self, word: usize, amount: i64) {
        let mut state = self.enter();
        let count = &mut state.words.entry(Event::Word(self.host(), word)).or_default().value;
        *count = count.wrapping_add_signed(amount);
    }

    fn fence(&self) {}

    fn to_read(&self, offset: usize, len: usize) -> Span {
        self.segment.part(offset, len).unwrap()
    }

    fn to_write(&self, offset: usize, len: usize) -> Span {
        self.to_read(offset, len)
    }

    fn populate(&self, range: Range<usize>) -> bool {
        range.end <= self.segment.len() && self.cluster.short_of_memory != Some(self.number)
    }
}

impl Waiting for Rank<'_> {
    type Wait = ();

    fn pause(&self, (): &mut (), _: impl Fn() -> Option<usize>) -> bool {
        true
    }

    fn sleep(&self, (): &mut (), word: usize, seen: u64) {
        let (mut state, event) = (self.enter(), Event::Word(self.host(), word));
        if state.words.get(&event).map_or(0, |word| word.value) == seen {
            self.sleep_until(&mut state, event);
        }
    }

    fn wake(&self, word: usize) {
        self.cluster.state.lock().wake(Event::Word(self.host(), word));
    }
}

impl Network for Rank<'_> {
    fn exchange(&self, send: Option<(usize, Span)>, receive: Option<(usize, Span)>) -> Result<()> {
        let (mut state, rank) = (self.enter(), self.number);
        for (is_send, half) in [(true, send), (false, receive)] {
            let Some((peer, bytes)) = half else { continue };
            state.unstarted.push(Transfer { rank, peer, is_send, bytes });
            *state.transfers.entry(rank).or_default() += 1;
        }
        while state.transfers.contains_key(&rank) {
            self.sleep_until(&mut state, Event::Transfer(rank));
        }
        Ok(())
    }
}
