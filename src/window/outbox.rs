//! Sending the fragments of windows. One for which the link has no room is kept, so that sending never fails.

use crate::base::clock::Clock;
use crate::base::span::Span;
use crate::base::storage::Storage;
use crate::link::{LARGEST_QUICK_FRAGMENT, Link};
use crate::transport::{Endpoint, Transport};
use std::collections::{BTreeMap, VecDeque};

/// What is kept for a peer stays small. No request is added while anything waits, and the peer's own limits bound the
/// replies.
#[derive(Default)]
pub struct Outbox {
    stalled: BTreeMap<u64, VecDeque<(u16, Storage)>>,
    /// A short fragment is put together here, so that the line which the receiver polls is written in one go.
    short: Option<Storage>,
}

impl Outbox {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.stalled.is_empty()
    }

    #[inline(always)]
    pub fn is_stalled(&self, to: Endpoint) -> bool {
        !self.is_empty() && self.stalled.contains_key(&to.0)
    }

    pub fn stalled_peers(&self) -> impl Iterator<Item = Endpoint> {
        self.stalled.keys().map(|&peer| Endpoint(peer))
    }

    /// `fill` runs exactly once, even if the peer is lost.
    #[inline(always)]
    pub fn send(
        &mut self,
        transport: &mut Transport<impl Link, impl Clock>,
        (to, tag, len): (Endpoint, u16, usize),
        mut fill: impl FnMut(Span),
    ) {
        if len <= LARGEST_QUICK_FRAGMENT {
            let room = self.short.get_or_insert_with(|| Storage::new(LARGEST_QUICK_FRAGMENT)).span().take(len);
            fill(room);
            self.send_copy(transport, to, tag, room);
        } else if self.is_stalled(to) || !transport.send_one_sided(to, tag, len, &mut fill) {
            let copy = Storage::new(len);
            fill(copy.span());
            self.keep(transport, to, tag, copy);
        }
    }

    #[inline(always)]
    pub fn send_copy(&mut self, transport: &mut Transport<impl Link, impl Clock>, to: Endpoint, tag: u16, bytes: Span) {
        if self.is_stalled(to) || !transport.send_one_sided_copy(to, tag, bytes) {
            self.keep(transport, to, tag, Storage::copy_of(bytes));
        }
    }

    #[cold]
    fn keep(&mut self, transport: &mut Transport<impl Link, impl Clock>, to: Endpoint, tag: u16, fragment: Storage) {
        self.stalled.entry(to.0).or_default().push_back((tag, fragment));
        transport.link.request_maintenance();
    }

    /// Returns how many fragments have gone.
    pub fn drain(&mut self, transport: &mut Transport<impl Link, impl Clock>) -> usize {
        let mut sent = 0;
        self.stalled.retain(|&peer, queue| {
            while let Some((tag, fragment)) = queue.front()
                && (transport.send_one_sided_copy(Endpoint(peer), *tag, fragment.span())
                    || transport.is_lost(Endpoint(peer)))
            {
                queue.pop_front();
                sent += 1;
            }
            !queue.is_empty()
        });
        sent
    }
}
