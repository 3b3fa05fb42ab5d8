//! Clients that send what no client would, beside one that behaves.

use super::super::control::Request;
use super::super::records::{Post, add, add_route, add_sge};
use super::super::ring::Record;
use super::*;
use fastrand::Rng;

/// Mostly small, so that it often names something that is there.
fn number(random: &mut Rng) -> usize {
    match random.u8(..8) {
        0 => random.usize(..),
        1 => usize::MAX - random.usize(..3),
        2 => 1 << random.u8(..34),
        _ => random.usize(..3),
    }
}

/// Its own port, so that nothing leaves the host.
fn route(random: &mut Rng, proxy: &Proxy) -> Route {
    let port = &proxy.ports()[0];
    let to = Contact { gid: port.gids[0].bytes, lid: port.lid, service: port.service };
    Route { port: [0, 0, 200][random.usize(..3)], gid: [0, 0, 9][random.usize(..3)], to }
}

fn request(random: &mut Rng, proxy: &Proxy) -> Request {
    let [first, second, third, fourth] = [(); 4].map(|()| number(random));
    let receives = if random.bool() { Receives::Own { depth: fourth } } else { Receives::Shared(Srq(fourth as u32)) };
    let (route, is_caller) = (route(random, proxy), random.bool());
    match random.u8(..9) {
        0 => Request::Populate { offset: first, len: second },
        1 => Request::Register { adapter: first, offset: second, len: third, access: fourth as u8 },
        2 => Request::Deregister(first as u32),
        3 => Request::CreateCq { adapter: first, depth: second },
        4 => Request::CreateSrq { adapter: first, depth: second },
        5 => Request::CreateQp(QpSpec {
            port: first as u8,
            cq: Cq(second as u32),
            send_depth: third,
            sges: 1,
            receives,
            is_bulk: false,
        }),
        6 => Request::Join(
            first as u32,
            Partner { route, number: 0, mtu: second as u8, reads: third as u8, secret: 0, is_caller },
        ),
        7 => Request::Halt(first as u32),
        _ => Request::DestroyQp(first as u32),
    }
}

fn record(random: &mut Rng, proxy: &Proxy) -> Record {
    let (mut record, at) = (Record::new(), Remote { address: number(random) as u64, key: number(random) as u32 });
    let verbs = [
        Verb::Send,
        Verb::Write(at),
        Verb::Read(at),
        Verb::FetchAdd(at, 1),
        Verb::CompareSwap { at, compare: 0, swap: 1 },
    ];
    match random.u8(..4) {
        0 => add_route(&mut record, &route(random, proxy), random.bool()),
        1 => add(&mut record, &[random.u8(2..4), random.u8(..3), 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]),
        _ => {
            let (qp, verb) = (number(random) as u32, verbs[random.usize(..verbs.len())]);
            Post { qp, id: 0, verb, inline: random.bool(), signalled: random.bool() }.write(&mut record);
        }
    }
    for _ in 0..[0, 1, 1, 1, 2, 200][random.usize(..6)] {
        add_sge(
            &mut record,
            Sge { address: number(random) as u64, len: number(random) as u32, key: number(random) as u32 },
        );
    }
    if random.u8(..6) == 0 {
        record.truncate(random.usize(..=record.len()));
    }
    record
}

#[test]
fn malformed_requests_cost_only_their_client() {
    let (running, seeds) =
        if has_adapter() { (Running::start(true, QUOTA), 40) } else { (Running::start(false, QUOTA), 2000) };
    let (mut good, mut reasons) = (running.client().unwrap(), std::collections::BTreeSet::new());
    let pair = Loop::new(&mut good, 64, false);
    for seed in 0..seeds {
        let (mut random, mut bad) = (Rng::with_seed(seed), running.client().unwrap());
        Loop::new(&mut bad, 4096, false);
        let reason = loop {
            let outcome = match random.u8(..12) {
                0 => control::send(&bad.line.socket, &vec![seed; random.usize(..4)], &[]),
                1..5 => bad.line.ask(&request(&mut random, &bad)).map(drop),
                _ => bad.line.submit(&record(&mut random, &bad)),
            };
            if let Err(error) = outcome.and(bad.line.ask(&Request::Drain))
                && let Some((_, reason)) = error.to_string().split_once("has failed: ")
            {
                break reason.to_owned();
            }
        };
        assert!(reason.starts_with("a request ") || reason == "it sent a malformed message", "seed {seed}: {reason}");
        reasons.insert(reason);
        running.await_clients(1);
        pair.memory.append_bytes(&seed.to_ne_bytes());
        pair.send(&mut good, 8);
        pair.await_completions(&mut good, 2);
        assert_eq!(pair.memory.skip(8).load_word(), seed);
    }
    assert!(reasons.len() >= if seeds > 1000 { 16 } else { 5 }, "{reasons:?}");
    drop(good);
    running.await_clients(0);
    assert!(running.fabric.lock().is_empty());
}
