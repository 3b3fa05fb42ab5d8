//! `ferrule inspect`: what one rank is waiting for.

use super::output::{bytes, print, print_json};
use super::{Exit, failure};
use crate::base::error::Result;
use crate::engine::{Alike, AwaitedRank, BusyPeer, Entry, Inspection};
use crate::link::shm::question;
use crate::ompi::read_tag;
use crate::tagged::{Queue, Tag};
use serde_json::{Value, json};

const NOTHING_WAITS: &str = "No tagged message or receive is waiting. Under the BTL, Open MPI matches messages itself, so \
    they do not show here.\n";

fn title(queue: Queue) -> &'static str {
    match queue {
        Queue::Posted => "Receives that no message has matched",
        Queue::Receiving => "Receives that wait for the rest of their message",
        Queue::Sending => "Sends that have not ended",
        Queue::Unexpected => "Messages that no receive has matched",
    }
}

fn wide([low, high]: [u64; 2]) -> String {
    format!("{:#x}", u128::from(high as u32) << 64 | u128::from(low))
}

fn entry_as_json(&Entry { queue, alike: Alike { tag, ignore, endpoint }, count, bytes }: &Entry) -> Value {
    let mut entry = match read_tag(Tag(tag), Tag(ignore)) {
        Some((communicator, source, tag)) => json!({ "communicator": communicator, "source": source, "tag": tag }),
        None => json!({ "tag": wide(tag), "ignore": wide(ignore) }),
    };
    (entry["queue"], entry["count"], entry["bytes"]) = (json!(queue), count.into(), bytes.into());
    entry["endpoint"] = endpoint.map(|endpoint| format!("{endpoint:#x}")).into();
    entry
}

fn peer_as_json(BusyPeer { endpoint, state, credit, backlog }: &BusyPeer) -> Value {
    json!({ "endpoint": format!("{endpoint:#x}"), "state": state, "credit": credit, "backlog": backlog })
}

fn communicator_as_text(context: u32) -> String {
    if context == 0 { "MPI_COMM_WORLD".into() } else { format!("communicator {context}") }
}

fn entry_as_text(&Entry { queue, alike: Alike { tag, ignore, endpoint }, count, bytes: size }: &Entry) -> String {
    let envelope = match read_tag(Tag(tag), Tag(ignore)) {
        Some((context, source, tag)) => {
            let communicator = communicator_as_text(context);
            let tag = tag
                .map_or("any tag".into(), |tag| format!("tag {tag}{}", if tag < 0 { " (a collective)" } else { "" }));
            format!("{communicator}, {}, {tag}", source.map_or("any source".into(), |rank| format!("source {rank}")))
        }
        None if ignore == [0; 2] => format!("tag {}", wide(tag)),
        None => format!("tag {} ignoring {}", wide(tag), wide(ignore)),
    };
    let way = if queue == Queue::Sending { "to" } else { "from" };
    let peer = endpoint.map_or(String::new(), |endpoint| format!(", {way} peer {endpoint:#x}"));
    format!("  {count} of {envelope}{peer}: {}\n", bytes(size))
}

fn as_text(Inspection { entries, unlisted, peers, unlisted_peers, collectives }: &Inspection) -> String {
    let more = |count: usize| if count > 0 { format!("  and {count} more\n") } else { String::new() };
    let as_line = |&AwaitedRank { communicator, rank }| {
        format!("A collective of {} waits for rank {rank}\n", communicator_as_text(communicator))
    };
    let mut text =
        collectives.iter().map(as_line).collect::<String>() + if entries.is_empty() { NOTHING_WAITS } else { "" };
    for part in entries.chunk_by(|one, other| one.queue == other.queue) {
        let (queue, lines) = (part[0].queue, part.iter().map(entry_as_text).collect::<String>());
        text += &format!("{}\n{lines}{}", title(queue), more(unlisted.get(&queue).copied().unwrap_or(0)));
    }
    text += if peers.is_empty() { "No peer is busy.\n" } else { "Busy peers\n" };
    for BusyPeer { endpoint, state, credit, backlog } in peers {
        text += &format!(
            "  {endpoint:#x}: {state}; credit for {}; {backlog} tagged sends not started\n",
            bytes(*credit as u64)
        );
    }
    text + &more(*unlisted_peers)
}

pub fn inspect(pid: u32, json: bool) -> Result<Exit> {
    let unreadable = |_| failure("it gave no answer that this version of ferrule can read");
    let found = question::ask(pid).and_then(|answer| serde_json::from_slice::<Inspection>(&answer).map_err(unreadable));
    let found = found.map_err(|error| error.within(format_args!("cannot inspect process {pid}")))?;
    if !json {
        return print(as_text(&found)).map(|()| 0);
    }
    let entries = Value::from_iter(found.entries.iter().map(entry_as_json));
    let peers = Value::from_iter(found.peers.iter().map(peer_as_json));
    let Inspection { unlisted, unlisted_peers, collectives, .. } = found;
    let report = json!({ "entries": entries, "unlisted": unlisted, "peers": peers, "unlisted_peers": unlisted_peers,
        "collectives": collectives });
    print_json(&report).map(|()| 0)
}
