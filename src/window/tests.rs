//! The protocol between two ranks, over a link with very little room. `simulation::windows` has it among many.

mod fuzz;

use super::shape::Layout;
use super::*;
use crate::base::layout::{Blocks, Step};
use crate::base::span::Span;
use crate::link::address::tests::example;
use crate::transport::tests::fake_link::{FakeClock, FakeLink, Queues};
use fastrand::Rng;
use std::cell::RefCell;
use std::sync::Arc;

pub const SUM: Reduction = Reduction { op: Op::Sum, element: Element::BYTE };

thread_local! {
    /// Whether each request has ended.
    static REQUESTS: RefCell<Vec<bool>> = const { RefCell::new(Vec::new()) };
}

pub static HOOKS: Hooks = Hooks {
    new_request: || {
        REQUESTS.with_borrow_mut(|all| {
            all.push(false);
            Request::new(all.len()).unwrap()
        })
    },
    end_request: |request, _| {
        assert!(!REQUESTS.with_borrow_mut(|all| std::mem::replace(&mut all[request.get() - 1], true)))
    },
    combine_foreign: |_, _, _| {},
};

pub fn has_ended(request: Request) -> bool {
    REQUESTS.with_borrow(|all| all[request.get() - 1])
}

fn offsets(Blocks { offset, count, len, stride }: Blocks) -> impl Iterator<Item = isize> {
    (0..count as isize).flat_map(move |block| (0..len as isize).map(move |byte| offset + block * stride + byte))
}

/// An origin within so many bytes, a shape that lies inside them without overlap, and the place of each of its bytes.
pub fn random_shape(random: &mut Rng, room: usize) -> (usize, Shape, Vec<usize>) {
    let most = *random.choice(&[8, 300, 5000, room / 5]).unwrap();
    let (len, direction) = (random.usize(1..=most.min(700)), *random.choice(&[1, 1, -1]).unwrap());
    let blocks = Blocks {
        offset: random.isize(-9..9),
        count: 1 + most / len / 2,
        len,
        stride: direction * (len + random.usize(..2)) as isize,
    };
    let (shape, places): (_, Vec<isize>) = match random.u8(..4) {
        0 => (Shape::Strided(blocks), offsets(blocks).collect()),
        1 => {
            // Each block is a step of its own, and a loop around them is done twice.
            let single = |at| Blocks { offset: blocks.offset + at as isize * blocks.stride, count: 1, ..blocks };
            let width = blocks.count as isize * blocks.stride;
            let step = |at| {
                if at == 0 {
                    Step::Loop { steps: blocks.count, repeats: 2, stride: width }
                } else {
                    Step::Blocks(single(at - 1))
                }
            };
            let layout = Arc::new(Layout::new(blocks.count + 2, step).unwrap());
            let count = 1 + usize::from(most < 1000);
            let places = (0..2 * count as isize).flat_map(|pass| offsets(blocks).map(move |at| at + pass * width));
            (Shape::Nested { layout, count, extent: 2 * width }, places.collect())
        }
        _ => Some(random.usize(1..=3 * most)).map(|len| (Shape::Flat(len), (0..len as isize).collect())).unwrap(),
    };
    let [low, high] = [places.iter().min(), places.iter().max()].map(|end| *end.unwrap());
    let origin = random.isize((-low).max(0)..room as isize - high.max(0));
    (origin as usize, shape, places.into_iter().map(|at| (origin + at) as usize).collect())
}

struct End {
    transport: Transport<FakeLink, FakeClock>,
    windows: Windows,
    id: u32,
}

impl End {
    fn view(&mut self) -> View<'_, FakeLink, FakeClock> {
        self.windows.view(&mut self.transport, self.id).unwrap()
    }

    fn poll(&mut self) -> usize {
        let done = self.windows.advance(&mut self.transport);
        while let Some(finished) = self.transport.next_completion() {
            finished.completion.callback.inspect(|callback| callback.call(&finished.outcome));
        }
        done
    }

    /// On the other rank's window.
    fn issue(
        &mut self,
        action: Action,
        displacement: isize,
        shape: Shape,
        [source, result]: [Span; 2],
    ) -> Attempt<Option<Request>> {
        let (len, buffers) =
            (shape.hull().unwrap().size, Buffers { source: Walk::Flat(source), result: Walk::Flat(result) });
        let rank = 1 - self.view().window.rank;
        self.view().issue(&mut Operation {
            action,
            rank,
            displacement,
            skipped: 0,
            shape,
            len,
            buffers,
            wants_request: true,
        })
    }

    /// The fragments that it has sent and the other has not taken.
    fn sent(&self) -> Vec<(u16, Vec<u8>)> {
        self.transport.link.outgoing.borrow()[Lane::OneSided as usize].iter().cloned().collect()
    }
}

/// Rank 1's memory is `memory`. Rank 0 has none.
fn pair(capacity: usize, memory: Span, is_dynamic: bool) -> [End; 2] {
    let queues = [Queues::default(), Queues::default()];
    [0, 1].map(|rank| {
        let (outgoing, incoming) = (queues[rank].clone(), queues[1 - rank].clone());
        let link = FakeLink { outgoing, incoming, capacity, ..FakeLink::default() };
        let (mut transport, mut windows) = (Transport::new(link, FakeClock::default(), 0), Windows::default());
        let (other, own) = (transport.add_peer(&example(1)).unwrap().unwrap(), memory.take(rank * memory.len()));
        let backing = if is_dynamic { Backing::Dynamic } else { Backing::Own(own) };
        let id =
            windows.open(Plan { rank, backing, hooks: &HOOKS, lock_attempts: 0, patience: Duration::ZERO }).unwrap();
        let mut end = End { transport, windows, id };
        end.view().set_parts([0, memory.len()].into_iter().map(|len| Part { id, len, unit: 1, mapping: None }));
        end.view().introduce(1 - rank, other);
        end.view().attach(own);
        end
    })
}

fn settle([origin, target]: &mut [End; 2]) {
    while origin.poll() + target.poll() > 0 {}
}

#[test]
fn a_lock_a_put_and_an_unlock_are_one_request_and_the_formats_are_pinned() {
    let (memory, result) = (Span::leak(&[1; 64]), Span::leak(&[0; 4]));
    let mut ends = pair(9, memory, false);
    let strided = Shape::Strided(Blocks { offset: 1, count: 2, len: 2, stride: 3 });
    ends[0].view().lock(1, Some(Lock::Exclusive)).unwrap();
    ends[0].issue(Action::Put, 5, Shape::Flat(2), [Span::leak(&[7, 8]), Span::EMPTY]).unwrap();
    ends[0].issue(Action::FetchAccumulate(SUM), 4, strided, [Span::leak(&[1, 2, 3, 4]), result]).unwrap();
    let mark = ends[0].view().unlock(1).unwrap().unwrap();
    let word = |value: u8| [value, 0, 0, 0, 0, 0, 0, 0];
    let request = [
        &[0, 0, 16, 0, 0, 0, 0, 0, 5, 0, 2, 2][..],
        &[[0, 0, 0, 1, 1, 0, 2, 0], word(5)].concat(),
        &[7, 8],
        &[[3, 1, 2, 1, 1, 0, 4, 0], word(5), word(2), word(2), word(3)].concat(),
        &[1, 2, 3, 4],
    ];
    assert_eq!(ends[0].sent(), [(16, request.concat())]);
    ends[1].poll();
    assert_eq!(ends[1].sent(), [(17, [&word(0)[..], &[7, 8, 1, 1, 0]].concat())]);
    assert!(ends[0].view().has_passed(mark).is_err() && ends[0].poll() > 0 && ends[0].view().has_passed(mark).is_ok());
    assert_eq!((result.to_vec(), memory.skip(4).take(7).to_vec()), (vec![7, 8, 1, 1], vec![1, 8, 10, 1, 4, 5, 1]));

    let step = |at| {
        if at == 0 {
            Step::Loop { steps: 1, repeats: 2, stride: 3 }
        } else {
            Step::Blocks(Blocks { offset: 4, count: 1, len: 2, stride: 6 })
        }
    };
    let nested = Shape::Nested { layout: Arc::new(Layout::new(3, step).unwrap()), count: 1, extent: 9 };
    ends[0].view().fence(false).unwrap();
    ends[0].issue(Action::Get, 7, nested, [Span::EMPTY, result]).unwrap();
    ends[0].view().pass_barrier().unwrap_err();
    let layout =
        [[0, 0, 0, 0, 1, 0, 0, 0], word(1), word(2), [255; 8], word(3), word(4), word(1), word(2), word(6)].concat();
    let get = [
        &[0, 0, 16, 0, 0, 0, 0, 0, 5, 0, 0, 0][..],
        &[[1, 2, 0, 1, 1, 0, 4, 0], word(7), word(0), word(1), word(9)].concat(),
    ]
    .concat();
    assert_eq!(
        ends[0].sent(),
        [(18, [layout, vec![0; 32]].concat()), (16, get), (19, [&[0, 0, 16, 0][..], &word(0)].concat())]
    );
}

#[test]
fn short_operations_are_gathered_and_a_silent_target_holds_the_caller_back() {
    let memory = Span::leak(&[0; 8]);
    let (mut ends, one, mut accepted) = (pair(2, memory, false), Span::leak(&[1]), 0usize);
    ends[0].view().fence(false).unwrap();
    while ends[0].issue(Action::Accumulate(SUM), 3, Shape::Flat(1), [one, Span::EMPTY]).is_ok() {
        accepted += 1;
        assert!(accepted < 20_000);
    }
    settle(&mut ends);
    assert_eq!(memory.to_vec(), [0, 0, 0, accepted as u8, 0, 0, 0, 0]);
    assert!(
        accepted > 100 * ends[0].transport.counters.window_requests as usize && !ends[0].windows.has_unfinished_work()
    );
}

#[test]
fn memory_that_is_detached_between_two_pieces_is_left_alone() {
    let memory = Span::leak(&[0; 1 << 20]);
    let (mut ends, address) = (pair(1, memory, true), memory.start().addr());
    ends[0].view().fence(false).unwrap();
    let buffers = [Span::leak(&[1; 1 << 20]), Span::EMPTY];
    ends[0].issue(Action::Accumulate(SUM), address as isize, Shape::Flat(1 << 20), buffers).unwrap();
    ends[1].poll();
    let before = memory.to_vec();
    assert!(before[0] == 1 && ends[1].view().detach(address));
    settle(&mut ends);
    assert!(memory.to_vec() == before && matches!(ends[0].view().take_failure(), Err(Refusal::Range)));
}

#[test]
fn a_fence_takes_a_signal_for_each_doubling_of_the_ranks() {
    let [mut end, _] = pair(99, Span::EMPTY, false);
    let other = end.view().window.members[1].endpoint;
    end.view().set_parts((0..10_000).map(|_| Part { id: 0, len: 0, unit: 1, mapping: None }));
    let mut asked = Vec::new();
    while let Err(refusal) = end.view().pass_barrier() {
        if let Refusal::Stranger(rank) = refusal {
            end.view().introduce(rank, other);
            asked.push(rank);
        } else {
            end.view().take_signal(Signal { window: 0, meaning: Meaning::Arrived, value: asked.len() as u32 - 1 });
        }
    }
    assert_eq!((end.sent().len(), asked), (14, Vec::from_iter((0..14).map(|round| 1 << round))));
}

#[test]
fn a_lost_target_ends_its_requests_and_is_named() {
    let mut ends = pair(1, Span::leak(&[0; 9000]), false);
    ends[0].view().fence(false).unwrap();
    let get =
        |len| ends[0].issue(Action::Get, 0, Shape::Flat(len), [Span::EMPTY, Span::leak(&[0; 9000])]).unwrap().unwrap();
    let requests = [8, 8, 9000].map(get);
    ends[0].transport.fail_peer(0, &Status::PeerLost.because("it has died"));
    ends[0].poll();
    assert!(requests.into_iter().all(has_ended) && !ends[0].windows.has_unfinished_work());
    assert!(
        matches!(ends[0].view().take_failure(), Err(Refusal::Failed(error)) if error.to_string().ends_with("it has died"))
    );
}

#[test]
fn a_shape_fits_exactly_where_all_of_its_bytes_do() {
    let mut random = Rng::with_seed(1);
    for _ in 0..300 {
        let (origin, shape, places) = random_shape(&mut random, 30_000);
        let [low, high] = [places.iter().min(), places.iter().max()].map(|end| *end.unwrap());
        let fits = |cut: usize, len| shape.fits(origin as isize - cut as isize, len);
        assert!(fits(low, high + 1 - low) && !fits(low + 1, 1 << 40) && !fits(low, high - low));
    }
}
