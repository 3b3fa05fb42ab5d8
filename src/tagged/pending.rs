//! What is waiting in the tagged engine, for a person who asks why a job hangs.

use super::Tagged;
use super::receive::Stage;
use super::tag::{Envelope, Tag};
use crate::transport::Endpoint;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Queue {
    /// A receive that no message has matched.
    Posted,
    /// A matched receive that lacks some of its data.
    Receiving,
    /// A send that has not ended.
    Sending,
    /// A message that no receive has matched.
    Unexpected,
}

pub struct Pending {
    pub queue: Queue,
    pub tag: Tag,
    pub ignore: Tag,
    pub peer: Option<Endpoint>,
    /// The message's length, or the room of a posted receive.
    pub bytes: usize,
}

impl Tagged {
    pub fn pending(&self) -> impl Iterator<Item = Pending> {
        let exact = |queue, Envelope { tag, peer, len }| Pending {
            queue,
            tag,
            ignore: Tag::default(),
            peer: Some(peer),
            bytes: len,
        };
        let receives = self.receives.iter().filter_map(move |(_, receive)| match receive.stage {
            Stage::Posted => Some(Pending {
                queue: Queue::Posted,
                tag: receive.pattern.tag(),
                ignore: receive.pattern.shape().ignore,
                peer: receive.pattern.source(),
                bytes: receive.buffer.len(),
            }),
            Stage::Filling { envelope, .. } => Some(exact(Queue::Receiving, envelope)),
            Stage::Ended(_) => None,
        });
        let sends = self.sends.iter().filter(|(_, send)| send.ended.is_none()).map(|(_, send)| send.message);
        let sends = sends.map(move |message| {
            exact(Queue::Sending, Envelope { tag: message.tag, peer: message.to, len: message.data.len() })
        });
        let arrivals =
            self.unexpected.arrivals.iter().map(move |(_, arrival)| exact(Queue::Unexpected, arrival.envelope()));
        receives.chain(sends).chain(arrivals)
    }

    /// The bytes that may still be sent to a peer ahead of its receives, and how many sends to it have not started.
    pub fn credit_and_backlog(&self, peer: Endpoint) -> (usize, usize) {
        let flow = self.flows.get(peer.index()).and_then(Option::as_deref).filter(|flow| flow.endpoint == peer);
        flow.map_or((self.pool.first_credit(), 0), |flow| (flow.credit, flow.unstarted.len()))
    }
}
