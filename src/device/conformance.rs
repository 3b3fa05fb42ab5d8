//! What every device must do, between two queue pairs of its first port.

use super::port::{Contact, Route};
use super::*;
use std::time::{Duration, Instant};

const HALF: usize = 8192;

pub fn until<D: Device, T>(device: &mut D, mut outcome: impl FnMut(&mut D) -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(20);
    loop {
        if let Some(outcome) = outcome(device) {
            return outcome;
        }
        assert!(Instant::now() < deadline, "the device does not answer");
        device.pause();
    }
}

/// The ids, failures and lengths of the next completions, by id.
fn completions(device: &mut impl Device, cq: Cq, count: usize) -> Vec<(u64, Option<Failure>, u32)> {
    let mut found = Vec::new();
    until(device, |device| {
        let mut batch = Completions::new();
        device.poll(cq, &mut batch);
        // Only a receive's length means anything.
        found.extend(batch.iter().map(|each| (each.id, each.failure, if each.id >= 100 { each.len } else { 0 })));
        (found.len() >= count).then_some(())
    });
    found.sort_by_key(|&(id, ..)| id);
    found
}

pub fn run(device: &mut impl Device) {
    let (port, adapter) = (device.ports()[0].clone(), device.adapters()[0].clone());
    let route =
        Route { port: 0, gid: 0, to: Contact { gid: port.gids[0].bytes, lid: port.lid, service: port.service } };
    device.send_datagram(&route, &[7; 256], true);
    assert!(matches!(until(device, Device::next_event), Event::Datagram { port: 0, bytes } if bytes == [7; 256]));

    let memory = device.allocate(2 * HALF).unwrap();
    assert_eq!(memory.to_vec(), [0; 2 * HALF]);
    let registration = device.register(0, memory, LOCAL_WRITE | REMOTE_READ | REMOTE_WRITE | REMOTE_ATOMIC).unwrap();
    let sge = |at: usize, len: usize| Sge::new(memory.skip(at).take(len), registration.local_key);
    let far =
        |at: usize| Remote { address: registration.remote_start + (HALF + at) as u64, key: registration.remote_key };
    let cq = device.create_cq(0, 64).unwrap();
    let spec = QpSpec { port: 0, cq, send_depth: 8, receive_depth: 3, sges: 2, is_bulk: false };
    let [caller, called] = [spec; 2].map(|spec| device.create_qp(spec).unwrap());
    device.post_receives(called.qp, [(100, sge(HALF, 100)), (101, sge(HALF + 100, 100))].into_iter()).unwrap();
    device.post_receives(caller.qp, [(102, sge(0, 8))].into_iter()).unwrap();
    let partner = |other: NewQp, is_caller| Partner {
        route,
        number: other.number,
        mtu: port.mtu,
        reads: 2,
        secret: 5,
        is_caller,
    };
    device.connect_qp(called.qp, &partner(caller, false)).unwrap();
    if !device.connect_qp(caller.qp, &partner(called, true)).unwrap() {
        until(device, |device| {
            matches!(device.next_event()?, Event::Connected { number, .. } if number == caller.number).then_some(())
        });
    }

    let mut post = |id, verb, sges: &[Sge], inline, signalled| {
        device.post(caller.qp, Work { id, verb, sges, inline, signalled }).unwrap()
    };
    memory.append_bytes(b"inline").append_bytes(b"gathered");
    post(1, Verb::Send, &[sge(0, 6)], true, false);
    memory.append_bytes(b"reused");
    post(2, Verb::UrgentSend, &[sge(6, 8), sge(0, 6)], false, true);
    post(3, Verb::Write(far(1000)), &[sge(0, 5000)], false, false);
    post(4, Verb::Read(far(1006)), &[sge(6000, 8)], false, true);
    assert_eq!(completions(device, cq, 4), [(2, None, 0), (4, None, 0), (100, None, 6), (101, None, 14)]);
    let text = |at: usize, len: usize| memory.skip(at).take(len).to_vec();
    assert_eq!([text(HALF, 6), text(HALF + 100, 14), text(6000, 8)].concat(), b"inlinegatheredreusedgathered");

    if adapter.has_atomics {
        for (id, verb) in
            [(5, Verb::FetchAdd(far(7000), 40)), (6, Verb::CompareSwap { at: far(7000), compare: 40, swap: 9 })]
        {
            device.post(caller.qp, Work { id, verb, sges: &[sge(7000, 8)], inline: false, signalled: true }).unwrap();
        }
        assert_eq!(completions(device, cq, 2), [(5, None, 0), (6, None, 0)]);
        assert_eq!([7000, HALF + 7000].map(|at| memory.skip(at).load_word()), [40, 9]);
    }

    device.halt(caller.qp);
    assert_eq!(completions(device, cq, 1), [(102, Some(Failure::Flushed), 0)]);
    // A queue pair that is destroyed without waiting for its flushes leaves nothing that comes later.
    let doomed = device.create_qp(spec).unwrap();
    device.post_receives(doomed.qp, [(103, sge(0, 8))].into_iter()).unwrap();
    device.halt(doomed.qp);
    [doomed, caller, called].into_iter().for_each(|each| device.destroy_qp(each.qp));
    for is_first in (0..50).map(|round| round == 0) {
        let mut batch = Completions::new();
        device.poll(cq, &mut batch);
        assert!(is_first || batch.is_empty(), "{batch:?}");
        device.pause();
    }
    device.deregister(registration);
    device.free(memory);
}

#[test]
fn the_simulator_conforms() {
    for is_iwarp in [false, true] {
        run(&mut sim::Sim::new(&Default::default(), sim::Traits::roomy(is_iwarp)));
    }
}
