//! The real operations on one host under loom, which tries the reorderings that aarch64 allows and x86-64 does not.

use crate::base::span::Span;
use crate::base::storage::Storage;
use crate::collective::board::{Board, CONTROL};
use crate::collective::local::Local;
use crate::collective::{Domain, Memory, Operation, Waiting};
use loom::sync::atomic::{AtomicU64, fence};
use loom::sync::{Arc, Condvar, Mutex};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::Ordering::{self, Relaxed, SeqCst};

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    None,
    WeakPost,
    WeakFinish,
    WeakLook,
    NoFence,
}

struct Segment {
    words: HashMap<usize, AtomicU64>,
    /// A cell stands for the data of each slot and buffer.
    cells: HashMap<usize, loom::cell::UnsafeCell<()>>,
    bytes: Storage,
    /// The kernel's side of a futex.
    futex: (Mutex<()>, Condvar),
}

#[derive(Clone)]
struct Model {
    segment: Arc<Segment>,
    flaw: Flaw,
    sleeps: bool,
}

impl Memory for Model {
    const SLOTS: u64 = 2;
    const BUFFERS: u64 = 2;
    const BUFFER: usize = 256;

    fn load(&self, word: usize, order: Ordering) -> u64 {
        self.segment.words[&word].load(if self.flaw == Flaw::WeakLook { Relaxed } else { order })
    }

    fn store(&self, word: usize, value: u64, order: Ordering) {
        let flaw = if word.is_multiple_of(CONTROL) { Flaw::WeakFinish } else { Flaw::WeakPost };
        self.segment.words[&word].store(value, if self.flaw == flaw { Relaxed } else { order });
    }

    fn add(&self, word: usize, amount: i64) {
        self.segment.words[&word].fetch_add(amount as u64, Relaxed);
    }

    fn fence(&self) {
        if self.flaw != Flaw::NoFence {
            fence(SeqCst);
        }
    }

    fn to_read(&self, offset: usize, len: usize) -> Span {
        self.segment.cells[&offset].with(|_| self.segment.bytes.span().part(offset, len).unwrap())
    }

    fn to_write(&self, offset: usize, len: usize) -> Span {
        self.segment.cells[&offset].with_mut(|_| self.segment.bytes.span().part(offset, len).unwrap())
    }

    fn populate(&self, _: Range<usize>) -> bool {
        true
    }
}

impl Waiting for Model {
    type Wait = ();

    fn pause(&self, (): &mut (), _: impl Fn() -> Option<usize>) -> bool {
        if !self.sleeps {
            loom::thread::yield_now();
        }
        self.sleeps
    }

    fn sleep(&self, (): &mut (), word: usize, seen: u64) {
        let guard = self.segment.futex.0.lock().unwrap();
        if self.load(word, Relaxed) == seen {
            drop(self.segment.futex.1.wait(guard));
        }
    }

    fn wake(&self, _: usize) {
        let _guard = self.segment.futex.0.lock().unwrap();
        self.segment.futex.1.notify_all();
    }
}

fn check(flaw: Flaw, members: usize, sleeps: bool, program: fn(&mut Local<Model>)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(if members == 2 { 2 } else { 1 });
    model.check(move || {
        let in_each_page = |offsets: &'static [usize]| {
            (0..members).flat_map(move |member| offsets.iter().map(move |at| member * CONTROL + at))
        };
        let len = Board::<Model>::segment_len(members);
        let places = in_each_page(&[272, 528]).chain((members * CONTROL..len).step_by(Model::BUFFER));
        let segment = Arc::new(Segment {
            words: in_each_page(&[0, 128, 256, 264, 512, 520]).map(|word| (word, AtomicU64::new(0))).collect(),
            cells: places.map(|place| (place, loom::cell::UnsafeCell::new(()))).collect(),
            bytes: Storage::new(len),
            futex: Default::default(),
        });
        let member = |own| {
            let memory = Model { segment: segment.clone(), flaw, sleeps };
            move || program(&mut Local::new(Board::new(memory, own, &vec![Domain::default(); members], sleeps)))
        };
        let others: Vec<_> = (1..members).map(|own| loom::thread::spawn(member(own))).collect();
        member(0)();
        others.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

fn bcast(local: &mut Local<Model>, len: usize, root: usize) {
    let data = Storage::zeroed(len);
    data.span().append_bytes(&vec![local.board.own as u8 + 1; len]);
    local.bcast(data.span().into(), root).unwrap();
    assert!(data.span().to_vec() == vec![root as u8 + 1; len]);
}

/// The root goes round its slots, and then round its buffers, while nobody answers.
fn stream(local: &mut Local<Model>) {
    [8, 8, 8, 3 * Model::BUFFER].into_iter().for_each(|len| bcast(local, len, 0));
}

struct Sum;

impl Operation for Sum {
    fn element(&self) -> usize {
        1
    }

    fn is_commutative(&self) -> bool {
        true
    }

    fn combine(&self, left: Span, right: Span) {
        right.append_bytes(&[left.to_vec()[0] + right.to_vec()[0]]);
    }
}

/// Here only the posts of later steps show that a slot is free.
fn exchanges(local: &mut Local<Model>) {
    for _ in 0..3 {
        let data = Storage::new(1);
        data.span().append_bytes(&[1]);
        local.reduce(data.span().into(), data.span().into(), None, &Sum).unwrap();
        assert_eq!(data.span().to_vec(), [local.board.members as u8]);
    }
}

fn one_bcast(local: &mut Local<Model>) {
    bcast(local, 8, 1);
}

#[test]
fn data_is_whole_and_is_not_overwritten_early() {
    check(Flaw::None, 2, false, stream);
    check(Flaw::None, 2, false, exchanges);
    check(Flaw::None, 2, false, |local| [0, 1, 0, 1].into_iter().for_each(|root| bcast(local, 8, root)));
}

#[test]
fn no_sleeper_is_forgotten() {
    check(Flaw::None, 2, true, one_bcast);
    check(Flaw::None, 2, true, |local| (0..3).for_each(|_| bcast(local, 8, 0)));
    check(Flaw::None, 3, true, |local| local.barrier().unwrap());
}

#[test]
#[should_panic(expected = "the ranks disagree")]
fn loom_catches_a_weak_post() {
    check(Flaw::WeakPost, 2, false, stream);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn loom_catches_a_weak_finish() {
    check(Flaw::WeakFinish, 2, false, stream);
}

#[test]
#[should_panic(expected = "the ranks disagree")]
fn loom_catches_a_weak_look() {
    check(Flaw::WeakLook, 2, false, stream);
}

#[test]
#[should_panic(expected = "deadlock")]
fn loom_catches_a_sleep_without_the_fences() {
    check(Flaw::NoFence, 2, true, one_bcast);
}
