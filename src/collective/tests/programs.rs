//! Random programs against a sequential model, and the costs and promises that docs/collectives.md states.
#![allow(unsafe_code)]

use super::cluster::{Cluster, Rank, TestTeam};
use super::wires::{Synchronous, Wires};
use crate::base::buffer::Buffer;
use crate::base::layout::Packer;
use crate::base::span::Span;
use crate::base::storage::Storage;
use crate::collective::{Domain, Memory, Operation, Outcome};
use fastrand::Rng;
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[derive(Clone, Copy, PartialEq)]
enum Op {
    /// Each byte of an element of this length is added.
    Sum(usize),
    /// Two bytes are the function a x + b.
    Composition,
    /// It is not even associative, so its result shows how the operands were grouped, as rounding would.
    Grouping,
}

impl Op {
    fn apply(self, left: &[u8], right: &[u8]) -> Vec<u8> {
        let pair = |(left, right): (&[u8], &[u8])| {
            [left[0].wrapping_mul(right[0]), left[1].wrapping_mul(right[0]).wrapping_add(right[1])]
        };
        match self {
            Self::Sum(_) => std::iter::zip(left, right).map(|(left, right)| left.wrapping_add(*right)).collect(),
            Self::Composition => left.chunks(2).zip(right.chunks(2)).flat_map(pair).collect(),
            Self::Grouping => {
                std::iter::zip(left, right).map(|(left, right)| left.wrapping_mul(5) ^ right.rotate_left(1)).collect()
            }
        }
    }
}

impl Operation for Op {
    fn element(&self) -> usize {
        if let Self::Sum(len) = *self { len } else { 2 }
    }

    fn is_commutative(&self) -> bool {
        *self != Self::Composition
    }

    fn combine(&self, left: Span, right: Span) {
        assert!(left.len() == right.len() && right.len().is_multiple_of(self.element()));
        right.append_bytes(&self.apply(&left.to_vec(), &right.to_vec()));
    }
}

/// Like a datatype's cursor, it gives wrong bytes unless they are moved in order and once.
struct InOrder(Span);

impl Packer for InOrder {
    fn pack(&mut self, room: Span) {
        room.append(self.0.take(room.len()));
        self.0 = self.0.skip(room.len());
    }

    fn unpack(&mut self, data: Span) {
        self.0 = self.0.append(data);
    }
}

/// Gives the memory as it is, or as if it were scattered.
fn view(span: Span, is_scattered: bool) -> Buffer {
    match is_scattered {
        // SAFETY: the packer is never freed, and only the buffer has it.
        true => unsafe { Buffer::scattered(Box::leak(Box::new(InOrder(span))), span.len()) },
        false => span.into(),
    }
}

/// The bytes are odd, so that no product of them becomes 0.
fn data_of(rank: usize, call: usize, range: std::ops::Range<usize>) -> Vec<u8> {
    range.map(|at| (((at + rank * 1009 + call * 77) as u32).wrapping_mul(0x9e37_79b9) >> 24) as u8 | 1).collect()
}

struct Program {
    seed: u64,
    hosts: Vec<u64>,
    calls: usize,
    bits: u32,
    arrivals: Vec<AtomicUsize>,
}

/// Each rank has a host. The longest message has up to two to the power `bits` bytes.
pub fn check_random_program(seed: u64, hosts: Vec<u64>, calls: usize, bits: u32, wires: &mut dyn Wires) {
    let (mut random, arrivals) = (Rng::with_seed(seed), (0..calls).map(|_| AtomicUsize::new(0)).collect());
    let (caches, program) = (random.u32(1..20), Program { seed, hosts, calls, bits, arrivals });
    let domain = |cache| Domain { cache, node: cache / 4 };
    let cluster = Cluster::new(seed, program.hosts.iter().map(|&host| (host, domain(random.u32(..caches)))));
    cluster.run_over(wires, |_| usize::MAX, |rank, team| program.run(rank.number, team));
}

impl Program {
    fn check(seed: u64, hosts: Vec<u64>, calls: usize, bits: u32) {
        println!("seed {seed}");
        check_random_program(seed, hosts, calls, bits, &mut Synchronous::default());
    }

    fn run(&self, rank: usize, team: &mut TestTeam) {
        let (mut common, mut own) = (Rng::with_seed(self.seed), Rng::with_seed(self.seed << 16 | rank as u64));
        let (ranks, mut kind, mut root) = (self.hosts.len(), 0, 0);
        let are_ranges = self.hosts.chunk_by(|one, other| one == other).count()
            == self.hosts.iter().collect::<std::collections::HashSet<_>>().len();
        for call in 0..self.calls {
            // Runs of one rooted operation let some ranks get far ahead of others.
            if common.usize(..self.calls) < 30 {
                (kind, root) = (common.u8(..6), common.usize(..ranks));
            }
            let bits = common.u32(1..=self.bits);
            let (len, is_in_place, mut view) =
                (common.usize(1..1 << bits), common.bool(), |span| view(span, own.bool()));
            match kind {
                0 => {
                    self.arrivals[call].fetch_add(1, Relaxed);
                    assert_eq!((team.barrier().unwrap(), self.arrivals[call].load(Relaxed)), (Outcome::Done, ranks));
                }
                1 => {
                    let data = Storage::holding(&data_of(rank, call, 0..len));
                    assert_eq!(team.bcast(view(data.span()), root).unwrap(), Outcome::Done);
                    assert!(data.span().to_vec() == data_of(root, call, 0..len));
                }
                2 | 3 => {
                    let op =
                        if common.bool() { Op::Composition } else { Op::Sum([1, 8, 12, 200, 1024][common.usize(..5)]) };
                    let (len, root) = (len.next_multiple_of(op.element()), (kind == 2).then_some(root));
                    let (input, other) = (Storage::holding(&data_of(rank, call, 0..len)), Storage::zeroed(len));
                    let output =
                        root.is_none_or(|root| root == rank).then_some(if is_in_place { &input } else { &other });
                    let outcome = team.reduce(
                        view(input.span()),
                        output.map_or(Buffer::EMPTY, |each| view(each.span())),
                        root,
                        &op,
                    );
                    assert_eq!(outcome.unwrap() == Outcome::Done, are_ranges || op.is_commutative());
                    // With many ranks, only a few can afford the model.
                    if let Some(output) = output.filter(|_| {
                        (are_ranges || op.is_commutative())
                            && (ranks < 20 || root.is_some() || (rank + call).is_multiple_of(16))
                    }) {
                        let expected = (0..ranks)
                            .map(|of| data_of(of, call, 0..len))
                            .reduce(|left, right| op.apply(&left, &right));
                        assert!(Some(output.span().to_vec()) == expected);
                    }
                }
                _ => {
                    let (len, is_alltoall) = (len.div_ceil(ranks.min(8)), kind == 5);
                    let block = |storage: &Storage, of: usize| storage.span().skip(of * len).take(len);
                    let (input, other) =
                        (Storage::holding(&data_of(rank, call, 0..len * ranks)), Storage::zeroed(len * ranks));
                    let output = if is_in_place { &input } else { &other };
                    let [from, to] =
                        [&input, output].map(|each| Vec::from_iter((0..ranks).map(|of| view(block(each, of)))));
                    let outcome = match is_alltoall {
                        true => team.alltoall(|of| from[of], |of| to[of], len),
                        false => team.allgather(from[rank], is_in_place, |of| to[of], len),
                    };
                    assert_eq!(outcome.unwrap() == Outcome::Done, team.is_on_one_host());
                    for (of, at) in
                        (0..ranks).filter(|_| team.is_on_one_host()).map(|of| (of, if is_alltoall { rank } else { of }))
                    {
                        assert!(block(output, of).to_vec() == data_of(of, call, at * len..(at + 1) * len));
                    }
                }
            }
        }
    }
}

#[test]
fn random_programs_on_one_host() {
    (2..=9).for_each(|ranks| Program::check(ranks as u64, vec![0; ranks], 150, 14));
    Program::check(1, vec![0; 3], 600, 8);
}

#[test]
fn random_programs_in_a_tree() {
    Program::check(1, vec![0; 17], 200, 9);
    [(2, 37, 30), (3, 128, 8), (4, 256, 4), (5, 300, 3)]
        .into_iter()
        .for_each(|(seed, ranks, calls)| Program::check(seed, vec![0; ranks], calls, 11));
}

#[test]
fn random_programs_across_hosts() {
    for (seed, hosts) in (2..=11).map(|hosts| (hosts, hosts)).chain([(12, 2)]) {
        let mut random = Rng::with_seed(seed);
        let ranks = if seed == 12 { 40 } else { hosts + random.u64(1..6) };
        let mut places: Vec<_> = (0..ranks).map(|rank| if rank < hosts { rank } else { random.u64(..hosts) }).collect();
        if seed % 3 != 0 {
            places.sort_unstable();
        }
        Program::check(seed, places, 25, 16);
    }
}

/// Two sockets with eight caches each, and ranks dealt out to the sockets in turn or one socket after the other.
fn two_sockets(ranks: u32, are_dealt: bool) -> impl Iterator<Item = (u64, Domain)> {
    let core_of = move |rank| if are_dealt { rank % 2 * ranks / 2 + rank / 2 } else { rank };
    (0..ranks).map(core_of).map(move |core| (0, Domain { cache: core * 16 / ranks, node: core * 2 / ranks }))
}

fn sum(team: &mut TestTeam, rank: usize, len: usize, root: Option<usize>, op: Op) -> (Outcome, Vec<u8>) {
    let data = Storage::holding(&data_of(rank, 0, 0..len));
    (team.reduce(data.span().into(), data.span().into(), root, &op).unwrap(), data.span().to_vec())
}

#[test]
fn the_critical_paths_have_the_stated_numbers_of_transfers() {
    let operations: [fn(usize, &mut TestTeam); 5] = [
        |_, team| _ = team.barrier().unwrap(),
        |rank, team| _ = sum(team, rank, 8, None, Op::Sum(8)),
        |rank, team| _ = sum(team, rank, 8, Some(1), Op::Sum(8)),
        |_, team| _ = team.bcast(Storage::zeroed(8).span().into(), 1).unwrap(),
        |_, team| _ = team.allgather(Span::leak(&[0]).into(), false, |_| Span::leak(&[0]).into(), 1).unwrap(),
    ];
    let depths = |ranks| {
        operations.map(|operation| {
            let program = |rank: Rank, team: &mut TestTeam| (operation(rank.number, team), rank.depth()).1;
            Cluster::new(1, two_sockets(ranks, false)).run(|_| 0, program).into_iter().max().unwrap()
        })
    };
    assert_eq!([16, 128].map(depths), [[1; 5], [3, 3, 2, 2, 1]]);
}

#[test]
fn a_rank_that_runs_ahead_polls_only_its_neighbours_in_the_tree() {
    let operations: [fn(usize, usize, &mut TestTeam); 2] = [
        |rank, call, team| {
            let operands = (0..64).map(|of| data_of(of, call, 0..8));
            let (expected, data) = (
                operands.reduce(|left, right| Op::Sum(8).apply(&left, &right)),
                Storage::holding(&data_of(rank, call, 0..8)),
            );
            assert_eq!(
                team.reduce(data.span().into(), data.span().into(), Some(0), &Op::Sum(8)).unwrap(),
                Outcome::Done
            );
            assert!(rank != 0 || Some(data.span().to_vec()) == expected);
        },
        |rank, call, team| {
            let data = Storage::holding(&data_of(rank, call, 0..8));
            assert_eq!(
                (team.bcast(data.span().into(), 0).unwrap(), data.span().to_vec()),
                (Outcome::Done, data_of(0, call, 0..8))
            );
        },
    ];
    let most_polled = operations.map(|operation| {
        let program = |rank: Rank, team: &mut TestTeam| {
            (0..50).for_each(|call| operation(rank.number, call, team));
            rank.take_polled()
        };
        Cluster::new(1, two_sockets(64, false)).run(|_| 0, program).into_iter().skip(1).max().unwrap()
    });
    // Reductions go up through groups of 8, and broadcasts down through caches of 4.
    assert_eq!(most_polled, [8, 4]);
}

/// Counts its calls.
struct Counted(Cell<usize>);

impl Operation for Counted {
    fn element(&self) -> usize {
        2
    }

    fn is_commutative(&self) -> bool {
        false
    }

    fn combine(&self, left: Span, right: Span) {
        self.0.set(self.0.get() + 1);
        Op::Composition.combine(left, right);
    }
}

#[test]
fn a_long_reduction_among_many_ranks_has_few_operands_for_each() {
    // There are more pieces than groups, and than buffers.
    for (ranks, pieces, most_calls) in [(35, 9, 9 * 11 + 3 * 2), (128, 9, 9 * 15 + 2 * 7)] {
        let len = pieces * <Rank as Memory>::BUFFER - 2;
        let operands = (0..ranks as usize).map(|of| data_of(of, 0, 0..len));
        let expected = operands.reduce(|left, right| Op::Composition.apply(&left, &right)).unwrap();
        let program = |rank: Rank, team: &mut TestTeam| {
            let (data, op) = (Storage::holding(&data_of(rank.number, 0, 0..len)), Counted(Cell::new(0)));
            assert_eq!(team.reduce(data.span().into(), data.span().into(), None, &op).unwrap(), Outcome::Done);
            assert!(data.span().to_vec() == expected);
            op.0.get()
        };
        let calls = Cluster::new(1, two_sockets(ranks, false)).run(|_| usize::MAX, program);
        assert_eq!(calls.into_iter().max(), Some(most_calls));
    }
}

#[test]
fn a_barrier_crosses_between_sockets_only_at_the_top_of_its_tree() {
    let cluster = Cluster::new(1, two_sockets(128, true));
    cluster.run(|_| 0, |_, team| team.barrier().unwrap() == Outcome::Done);
    assert_eq!(cluster.crossings(), 16 * 8);
}

#[test]
fn operands_are_grouped_alike_on_every_rank_whatever_the_timing_and_the_binding() {
    for (ranks, hosts) in [(5, 1), (34, 1), (12, 6)] {
        let results = [(1, false), (2, true)].map(|(seed, are_dealt)| {
            let places = (0..).zip(two_sockets(ranks, are_dealt)).map(|(rank, (_, domain))| (rank % hosts, domain));
            let program = |rank: Rank, team: &mut TestTeam| {
                [8, 20_000].map(|len| sum(team, rank.number, len, None, Op::Grouping))
            };
            Cluster::new(seed, places).run(|_| usize::MAX, program)
        });
        assert!(results.iter().flatten().all(|each| *each == results[0][0] && each[1].0 == Outcome::Done));
    }
}

#[test]
fn all_ranks_decline_long_operations_if_one_has_no_bank() {
    for (has_budget, hosts) in [(false, 1), (true, 1), (false, 3), (true, 3)] {
        let mut cluster = Cluster::new(1, (0..7).map(|rank| (rank % hosts, Domain::default())));
        cluster.short_of_memory = has_budget.then_some(4);
        let program = |rank: Rank, team: &mut TestTeam| {
            [241, 240, 500].map(|len| sum(team, rank.number, len, None, Op::Sum(1)).0)
        };
        let outcomes = cluster.run(|rank| if rank == 4 && !has_budget { 100 } else { usize::MAX }, program);
        assert_eq!(outcomes, [[Outcome::Declined, Outcome::Done, Outcome::Declined]; 7]);
    }
}

#[test]
fn an_element_that_fits_no_buffer_is_declined() {
    let len = <Rank as Memory>::BUFFER + 1;
    let program = |rank: Rank, team: &mut TestTeam| sum(team, rank.number, len, None, Op::Sum(len)).0;
    assert_eq!(Cluster::new(1, two_sockets(2, false)).run(|_| usize::MAX, program), [Outcome::Declined; 2]);
}

#[test]
fn ranks_in_different_collectives_are_told_so() {
    let program = |rank: Rank, team: &mut TestTeam| {
        let data = Span::leak(&[0; 8]).into();
        (if rank.number == 0 { team.barrier() } else { team.reduce(data, data, None, &Op::Sum(8)) })
            .unwrap_err()
            .to_string()
    };
    let errors = Cluster::new(1, two_sockets(2, false)).run(|_| 0, program);
    assert_eq!(errors[0], "the ranks disagree: this one is in a barrier, and another in a reduction of 8 bytes");
}
