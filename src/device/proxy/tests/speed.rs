//! What the proxy adds, for `make bench`. As a test it checks only the bytes.

use super::*;
use crate::base::span::Span;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

const SEGMENT: usize = 64 << 10;
const SEGMENTS_IN_FLIGHT: usize = 16;
const LARGE: usize = 32 << 20;

fn wait(mut is_over: impl FnMut() -> bool) {
    for _ in (0u32..).take_while(|_| !is_over()).filter(|polls| polls % 4096 == 4095) {
        std::thread::yield_now();
    }
}

/// The median seconds of a step.
fn time(rounds: usize, steps: u32, mut step: impl FnMut()) -> f64 {
    let round = |_| {
        let began = Instant::now();
        (0..steps).for_each(|_| step());
        began.elapsed() / steps
    };
    let mut times: Vec<_> = (0..rounds).map(round).collect();
    times.sort();
    times[rounds / 2].as_secs_f64()
}

fn cache_line_transfer(rounds: usize) -> f64 {
    let (lines, mut turn) = ([const { [const { AtomicU64::new(0) }; 32] }; 2], 0);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for turn in 1..=rounds as u64 * 200 {
                wait(|| lines[0][0].load(Acquire) == turn);
                lines[1][0].store(turn, Release);
            }
        });
        let trip = || {
            turn += 1;
            lines[0][0].store(turn, Release);
            wait(|| lines[1][0].load(Acquire) == turn);
        };
        time(rounds, 200, trip) / 2.0
    })
}

/// From posting 8 bytes behind the link's header to reading them. Through a proxy, that is one way out and one way in.
fn small_message(device: &mut impl Device, rounds: usize) -> f64 {
    let (pair, mut serial) = (Loop::new(device, 8192, false), 0u64);
    let receive = |serial: u64| (0, pair.sge(4096 + serial as usize % 64 * 64, 64));
    device.post_receives(pair.ends[1].qp, (0..32).map(receive)).unwrap();
    time(rounds, 200, || {
        if serial % 32 == 0 {
            device.post_receives(pair.ends[1].qp, (serial + 32..serial + 64).map(receive)).unwrap();
        }
        pair.memory.skip(16).append_bytes(&serial.to_ne_bytes());
        let work = Work { id: 0, verb: Verb::Send, sges: &[pair.sge(0, 24)], inline: true, signalled: false };
        device.post(pair.ends[0].qp, work).unwrap();
        let mut batch = Completions::new();
        wait(|| (device.poll(pair.cq, &mut batch), !batch.is_empty()).1);
        assert_eq!(pair.memory.skip(4096 + serial as usize % 64 * 64 + 16).load_word(), serial);
        serial += 1;
    })
}

/// From the heap, through segments in the arena, to where the device writes them.
fn large_write(proxy: &mut Proxy, source: Span, rounds: usize) -> f64 {
    let (pair, start) = (Loop::new(proxy, SEGMENTS_IN_FLIGHT * SEGMENT + LARGE, false), SEGMENTS_IN_FLIGHT * SEGMENT);
    let seconds = time(rounds, 1, || {
        let (mut posted, mut done) = (0, 0);
        wait(|| {
            if posted < LARGE / SEGMENT && posted - done < SEGMENTS_IN_FLIGHT {
                let (slot, at) = (posted % SEGMENTS_IN_FLIGHT * SEGMENT, posted * SEGMENT);
                pair.memory.skip(slot).append(source.skip(at).take(SEGMENT));
                let to = Remote {
                    address: pair.registration.remote_start + (start + at) as u64,
                    key: pair.registration.remote_key,
                };
                let work = Work {
                    id: 0,
                    verb: Verb::Write(to),
                    sges: &[pair.sge(slot, SEGMENT)],
                    inline: false,
                    signalled: true,
                };
                proxy.post(pair.ends[0].qp, work).unwrap();
                posted += 1;
            }
            let mut batch = Completions::new();
            proxy.poll(pair.cq, &mut batch);
            done += batch.len();
            done == LARGE / SEGMENT
        });
    });
    assert!(pair.memory.skip(start).to_vec() == source.to_vec());
    seconds
}

#[test]
fn what_the_proxy_adds() {
    let (running, rounds) = (Running::start(false, 2 * LARGE), if cfg!(debug_assertions) { 1 } else { 101 });
    let mut direct = Loopback::open(&running.fabric).unwrap();
    for _ in 0..rounds.min(5) {
        let (before, added) = (cache_line_transfer(rounds), small_message(&mut running.client().unwrap(), rounds));
        let each_way = (added - small_message(&mut direct, rounds)) / 2.0;
        let line = (before + cache_line_transfer(rounds)) / 2.0;
        println!(
            "small: {:.0} ns each way, {:.2} cache-line transfers of {:.0} ns",
            each_way * 1e9,
            each_way / line,
            line * 1e9
        );
    }
    let bytes: Vec<u8> = (0..LARGE).map(|at| (at % 251) as u8).collect();
    let (source, sink) = (Span::leak(&bytes), Span::leak(&bytes));
    let (copy, through) =
        (time(rounds, 1, || _ = sink.append(source)), large_write(&mut running.client().unwrap(), source, rounds));
    println!("large: {:.1} GB/s, {:.2} of memcpy's", LARGE as f64 / through / 1e9, copy / through);
}
