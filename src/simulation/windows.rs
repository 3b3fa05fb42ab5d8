//! Windows, amid the other traffic and the storm. Each rank's program is a future that is pending while it is refused.
//!
//! A window begins with an array that the ranks count up under exclusive locks, and then has a slice for each origin.

use super::process::Simulated;
use super::{World, noise::noise, plan};
use crate::base::span::Span;
use crate::base::storage::Storage;
use crate::engine::{Engine, WindowView};
use crate::window::tests::{HOOKS, SUM, has_ended, random_shape};
use crate::window::{
    Action, Attempt, Backing, Buffers, Drain, Lock, Operation, Part, Plan, Refusal, Request, Shape, Walk,
};
use fastrand::Rng;
use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

const COUNTED: usize = 40_000;
const SLICE: usize = 100_000;

#[derive(Clone)]
struct Rank {
    engine: Rc<Engine<Simulated>>,
    id: u32,
    number: usize,
    /// Each rank's memory, and the displacement at which it begins.
    parts: Rc<[(Span, isize)]>,
    /// How many bytes of the array are counted up, and how often that has been done at each rank.
    counted: usize,
    counts: Rc<[Cell<u8>]>,
}

impl Rank {
    async fn until<T>(&self, mut call: impl FnMut(&mut WindowView<'_, Simulated>) -> Attempt<T>) -> T {
        poll_fn(|_| match self.engine.on_window(self.id, &mut call) {
            Err(Refusal::Busy) => Poll::Pending,
            outcome => Poll::Ready(outcome.unwrap()),
        })
        .await
    }

    async fn drain(&self, drain: Drain) {
        for mark in self.until(|view| Ok(view.drain_all(drain))).await {
            self.until(|view| view.has_passed(mark)).await;
        }
        self.until(|view| view.take_failure()).await;
    }

    async fn lock(&self, rank: usize, lock: Lock) {
        self.until(|view| view.lock(rank, Some(lock))).await;
        self.until(|view| view.await_near_lock(rank)).await;
    }

    async fn unlock(&self, rank: usize) {
        self.until(|view| view.unlock(rank)).await;
        self.drain(Drain::Remote).await;
    }

    async fn fence(&self) {
        self.until(|view| view.fence(false)).await;
        self.drain(Drain::Remote).await;
        self.until(|view| view.pass_barrier()).await;
    }

    async fn issue(
        &self,
        action: Action,
        (rank, offset, shape): (usize, usize, Shape),
        [source, result]: [Span; 2],
        wants_request: bool,
    ) -> Option<Request> {
        let (displacement, len) = (self.parts[rank].1 + offset as isize, shape.hull().unwrap().size);
        let buffers = Buffers { source: Walk::Flat(source), result: Walk::Flat(result) };
        let mut operation = Operation { action, rank, displacement, skipped: 0, shape, len, buffers, wants_request };
        self.until(|view| view.issue(&mut operation)).await
    }

    async fn count_up(&self, rank: usize) {
        let (copy, place) = (Storage::new(self.counted), || (rank, 0, Shape::Flat(self.counted)));
        self.lock(rank, Lock::Exclusive).await;
        self.issue(Action::Get, place(), [Span::EMPTY, copy.span()], false).await;
        self.drain(Drain::Local).await;
        let count = self.counts[rank].replace(self.counts[rank].get() + 1);
        assert!(copy.span().to_vec() == vec![count; self.counted], "the lock excludes the others");
        copy.span().append_bytes(&vec![count + 1; self.counted]);
        self.issue(Action::Put, place(), [copy.span(), Span::EMPTY], false).await;
        self.unlock(rank).await;
    }

    /// A few operations on this rank's slice, which `model` mirrors. Accumulates follow one another without a flush.
    async fn work_on_the_slice(&self, rank: usize, model: &mut [u8], random: &mut Rng) {
        let mut buffers = Vec::new();
        for _ in 0..random.usize(..5) {
            let action = *random
                .choice(&[Action::Put, Action::Get, Action::Accumulate(SUM), Action::FetchAccumulate(SUM)])
                .unwrap();
            let (offset, shape, places) = random_shape(random, SLICE);
            let (data, old) =
                (noise(random.usize(..1000), places.len()), Vec::from_iter(places.iter().map(|&at| model[at])));
            for (&at, &byte) in places.iter().zip(data).filter(|_| action != Action::Get) {
                model[at] = if action == Action::Put { byte } else { model[at].wrapping_add(byte) };
            }
            let (pair, is_plain) =
                ([(); 2].map(|()| Storage::new(data.len())), matches!(action, Action::Put | Action::Get));
            pair[0].span().append_bytes(data);
            if is_plain {
                self.drain(Drain::Remote).await;
            }
            let place = (rank, COUNTED + self.number * SLICE + offset, shape);
            if let Some(request) = self.issue(action, place, pair.each_ref().map(Storage::span), random.bool()).await {
                poll_fn(|_| if has_ended(request) { Poll::Ready(()) } else { Poll::Pending }).await;
                assert!(
                    !action.fetches() || pair[1].span().to_vec() == old,
                    "a request ends when its data is in place"
                );
                pair[0].span().zero();
            }
            if is_plain {
                self.drain(Drain::Remote).await;
            }
            buffers.push((pair, action.fetches().then_some(old)));
        }
        self.drain(Drain::Local).await;
        for ([source, result], expected) in buffers {
            source.span().zero();
            assert!(expected.is_none_or(|expected| result.span().to_vec() == expected), "it has fetched the old bytes");
        }
    }

    fn check(&self, models: &[Vec<u8>]) {
        for (&(memory, _), model) in self.parts.iter().zip(models) {
            assert!(
                memory.skip(COUNTED + self.number * SLICE).take(SLICE).to_vec() == *model,
                "the slice is as modelled"
            );
        }
    }

    /// A rank that has done its passive-target work computes, until all have.
    async fn run(self, mut random: Rng, passive: Rc<RefCell<Vec<bool>>>) {
        let (ranks, mut models) = (self.parts.len(), vec![vec![0; SLICE]; self.parts.len()]);
        for _ in 0..random.usize(..8) {
            let rank = random.usize(..ranks) * random.usize(..2);
            if random.bool() {
                self.count_up(rank).await;
            } else {
                self.lock(rank, Lock::Shared).await;
                self.work_on_the_slice(rank, &mut models[rank], &mut random).await;
                self.unlock(rank).await;
                self.check(&models);
            }
        }
        passive.borrow_mut()[self.number] = false;
        poll_fn(|_| if passive.borrow().contains(&true) { Poll::Pending } else { Poll::Ready(()) }).await;
        for _ in 0..2 {
            self.fence().await;
            let rank = random.usize(..ranks);
            self.work_on_the_slice(rank, &mut models[rank], &mut random).await;
        }
        self.fence().await;
        self.check(&models);
        self.engine.close_window(self.id).unwrap();
    }
}

type Program = Pin<Box<dyn Future<Output = ()>>>;

fn open(world: &mut World, memory: &[Storage], passive: &Rc<RefCell<Vec<bool>>>) -> Vec<Option<Program>> {
    let (count, is_dynamic) = (world.nodes.len(), world.random.u8(..3) == 0);
    let start = |span: Span| if is_dynamic { span.start().addr() as isize } else { 0 };
    let parts: Rc<[_]> = memory.iter().map(|each| (each.span(), start(each.span()))).collect();
    let ids = Vec::from_iter(world.nodes.iter().enumerate().map(|(rank, node)| {
        let backing = if is_dynamic { Backing::Dynamic } else { Backing::Own(parts[rank].0) };
        node.engine
            .open_window(Plan { rank, backing, hooks: &HOOKS, lock_attempts: 0, patience: Duration::ZERO })
            .unwrap()
    }));
    let (counted, counts): (_, Rc<[_]>) =
        (*world.random.choice(&[4, 3000, COUNTED]).unwrap(), vec![Cell::new(0); count].into());
    let program = |(number, node): (usize, &super::Node)| {
        let introduce = |view: &mut WindowView<'_, Simulated>| {
            view.set_parts(ids.iter().map(|&id| Part { id, len: parts[0].0.len(), unit: 1, mapping: None }));
            node.endpoints.iter().enumerate().for_each(|(rank, each)| view.introduce(rank, each.unwrap_or_default()));
            // The cut lies in the first slice, so some operations span two regions.
            let (own, cut) = (parts[number].0, COUNTED + SLICE / 2);
            Ok([own.take(cut), own.skip(cut)].map(|region| view.attach(region)))
        };
        node.engine.on_window(ids[number], introduce).unwrap();
        let rank = Rank {
            engine: node.engine.clone(),
            id: ids[number],
            number,
            parts: parts.clone(),
            counted,
            counts: counts.clone(),
        };
        Some(Box::pin(rank.run(world.random.fork(), passive.clone())) as Program)
    };
    world.nodes.iter().enumerate().map(program).collect()
}

/// Returns whether all programs have ended.
fn go_on(world: &World, programs: &RefCell<Vec<Option<Program>>>) -> bool {
    let mut programs = programs.borrow_mut();
    for (program, _) in programs.iter_mut().zip(&world.nodes).filter(|(_, node)| !node.is_computing) {
        program.take_if(|program| program.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready());
    }
    programs.iter().all(Option::is_none)
}

pub fn run(seed: u64) -> World {
    let mut random = Rng::with_seed(seed);
    let mut world = World::among_all(seed, plan::hosts(&mut random), &mut random);
    let count = world.nodes.len();
    let memory = Vec::from_iter((0..count).map(|_| Storage::zeroed(COUNTED + count * SLICE)));
    let passive = Rc::new(RefCell::new(vec![true; count]));
    let programs = RefCell::new(open(&mut world, &memory, &passive));
    for _ in 0..1 << random.u8(..8) {
        world.storm(32, None);
        go_on(&world, &programs);
    }
    world.repair_cables();
    world.calm("passive-target work on computing hosts", |world| {
        world.nodes.iter_mut().zip(&*passive.borrow()).for_each(|(node, is_at_work)| node.is_computing = !is_at_work);
        go_on(world, &programs);
        !passive.borrow().contains(&true)
    });
    world.nodes.iter_mut().for_each(|node| node.is_computing = false);
    world.calm("the fences", |world| go_on(world, &programs));
    world.finish_traffic();
    world.audit();
    world
}
