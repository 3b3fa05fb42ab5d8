//! Clients that send what no client would, beside one that behaves.

use super::super::control::Request;
use super::super::records::{Post, add, add_route, add_sge};
use super::super::ring::Record;
use super::*;
use crate::base::fuzz::{self, Input};

/// Its own port, so that nothing leaves the host.
fn route(input: &mut Input<'_>, proxy: &Proxy) -> Route {
    let port = &proxy.ports()[0];
    let to = Contact { gid: port.gids[0].bytes, lid: port.lid, service: port.service };
    Route { port: input.pick(&[0, 0, 200]), gid: input.pick(&[0, 0, 9]), to }
}

fn request(input: &mut Input<'_>, proxy: &Proxy) -> Request {
    let [first, second, third, fourth] = [(); 4].map(|()| input.number() as usize);
    let (route, is_caller) = (route(input, proxy), input.flag());
    match input.below(9) {
        0 => Request::Populate { offset: first, len: second },
        1 => Request::Register { adapter: first, offset: second, len: third, access: fourth as u8 },
        2 => Request::Deregister(first as u32),
        3 => Request::CreateCq { adapter: first, depth: second },
        4 | 5 => Request::CreateQp(QpSpec {
            port: first as u8,
            cq: Cq(second as u32),
            send_depth: third,
            sges: 1,
            receive_depth: fourth,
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

fn record(input: &mut Input<'_>, proxy: &Proxy) -> Record {
    let (mut record, at) = (Record::new(), Remote { address: input.number(), key: input.number() as u32 });
    let verbs = [
        Verb::Send,
        Verb::Write(at),
        Verb::Read(at),
        Verb::FetchAdd(at, 1),
        Verb::CompareSwap { at, compare: 0, swap: 1 },
    ];
    match input.below(4) {
        0 => add_route(&mut record, &route(input, proxy), input.flag()),
        1 => add(&mut record, &[records::RECEIVES, input.below(3) as u8, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]),
        _ => {
            let (qp, verb) = (input.number() as u32, input.pick(&verbs));
            Post { qp, id: 0, verb, inline: input.flag(), signalled: input.flag() }.write(&mut record);
        }
    }
    for _ in 0..input.pick(&[0, 1, 1, 1, 2, 200]) {
        add_sge(&mut record, Sge { address: input.number(), len: input.number() as u32, key: input.number() as u32 });
    }
    if input.below(6) == 0 {
        record.truncate(input.below(record.len() + 1));
    }
    record
}

/// Any byte may change unless the daemon has a real adapter, on which a damaged route could leave the host.
fn damaged(input: &mut Input<'_>, message: &[u8], uses_adapter: bool) -> Vec<u8> {
    let mut bytes = message.to_vec();
    if !uses_adapter && input.below(4) == 3 {
        input.damage(&mut bytes);
    }
    bytes
}

/// Gives the client an answer that the daemon has not sent.
fn forge_answer(input: &mut Input<'_>, client: &mut Proxy, cq: Cq) {
    let completion = records::write_completion(0, &Completion { id: 0, failure: None, len: 0, qp_number: 0 });
    let news = [&[records::NEWS][..], &serde_json::to_vec(&control::News::PortChanged(0, true)).unwrap()].concat();
    let mut bytes = input.pick(&[&completion[..], &news, &[records::DATAGRAM, 0, 0]]).to_vec();
    input.damage(&mut bytes);
    let (mut answers, _) = client.line.arena.rings(true);
    answers.next = client.line.answers.next;
    answers.push(&bytes);
    client.poll(cq, &mut Completions::new());
    while client.next_event().is_some() {}
}

#[test]
fn fuzz_proxy_malformed_requests_cost_only_their_client() {
    let uses_adapter = !cfg!(fuzzing) && has_adapter();
    let running = Running::start(uses_adapter, QUOTA);
    let (mut good, mut reasons) = (running.client().unwrap(), std::collections::BTreeSet::new());
    let (pair, mut serial) = (Loop::new(&mut good, 64, false), 0u64);
    fuzz::run(if uses_adapter { 40 } else { 2000 }, |input| {
        let mut bad = running.client().unwrap();
        let cq = Loop::new(&mut bad, 4096, false).cq;
        while !input.is_empty() {
            let outcome = match input.below(12) {
                0..4 => bad.line.ask(&request(input, &bad)).map(drop),
                4 => {
                    let text = serde_json::to_vec(&request(input, &bad)).unwrap();
                    // The reply is left for the next request to read.
                    _ = net::send(&bad.line.socket, &damaged(input, &text, uses_adapter), net::SendFlags::NOSIGNAL);
                    Ok(())
                }
                5 if input.below(4) == 3 => {
                    forge_answer(input, &mut bad, cq);
                    break;
                }
                5 => {
                    ring::publish(bad.line.arena.arming(), input.number());
                    Ok(())
                }
                _ => {
                    let record = record(input, &bad);
                    bad.line.submit(&damaged(input, &record, uses_adapter))
                }
            };
            if let Err(error) = outcome.and(bad.line.ask(&Request::Drain))
                && let Some((_, reason)) = error.to_string().split_once("has failed: ")
            {
                let is_fair =
                    ["a request ", "it sent a malformed", "it has ended"].map(|start| reason.starts_with(start));
                assert!(is_fair.contains(&true), "{reason}");
                reasons.insert(reason.to_owned());
                break;
            }
        }
        drop(bad);
        running.await_clients(1);
        serial += 1;
        pair.memory.append_bytes(&serial.to_ne_bytes());
        pair.send(&mut good, 8);
        pair.await_completions(&mut good, 2);
        assert_eq!(pair.memory.skip(8).load_word(), serial);
    });
    assert!(reasons.len() >= if uses_adapter { 5 } else { 15 }, "{reasons:?}");
    drop(good);
    running.await_clients(0);
    assert!(running.fabric.lock().is_empty());
}

#[test]
fn fuzz_proxy_greetings() {
    let (running, mut welcomed) = (Running::start(false, QUOTA), 0);
    fuzz::run(200, |input| {
        let mut setting = || {
            let mut value = input.pick(&["1", "mlx5_0:1,mlx5_1", "10.0.0.0/8", "4k", "on"]).as_bytes().to_vec();
            input.damage(&mut value);
            (input.pick(&options::DEVICE_KEYS).setting().name.into(), String::from_utf8_lossy(&value).into())
        };
        let hello = serde_json::to_vec(&Hello { version: control::VERSION, settings: vec![setting()] }).unwrap();
        let socket = line::connect(&running.path).unwrap();
        net::send(&socket, &damaged(input, &hello, false), net::SendFlags::NOSIGNAL).unwrap();
        match control::receive(&socket).map(|(reply, _)| reply) {
            Ok(Reply::Refused(why)) => assert_ne!(why, crate::base::error::Error::from(Status::Internal).to_string()),
            reply => welcomed += usize::from(reply.is_ok()),
        }
        drop(socket);
        running.await_clients(0);
    });
    assert!(welcomed > 10, "{welcomed}");
}
