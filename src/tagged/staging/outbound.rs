//! Sending from device memory: the next windows are copied to the host while the first is sent.

use super::device_span;
use super::windows::{Pool, Window};
use crate::base::clock::Clock;
use crate::base::error::Result;
use crate::base::span::Span;
use crate::link::Link;
use crate::tagged::Tagged;
use crate::tagged::limits::Protocol;
use crate::transport::{Counters, Transport};
use std::collections::VecDeque;

/// A send's windows, in the order of the message and with no gaps.
#[derive(Default)]
pub struct Outbound(VecDeque<Window>);

impl Outbound {
    /// Gives the bytes that are ready from `offset` on. `data` ends where the copying is to stop.
    fn ready(&mut self, pool: &mut Pool, counters: &mut Counters, data: Span, offset: usize) -> Result<Option<Span>> {
        while self.0.len() < pool.depth()
            && let next = self.0.back().map_or(offset, Window::end)
            && next < data.len()
        {
            self.0.push_back(pool.take(next, data.len()));
            let window = self.0.back_mut().expect("it is there");
            counters.staged_bytes += window.len as u64;
            pool.start_copy(window, data, false)?;
        }
        let Some(first) = self.0.front_mut() else { return Ok(Some(Span::EMPTY)) };
        Ok(pool.is_settled(first)?.then(|| first.bytes_from(offset)))
    }
}

impl Tagged {
    /// A send's next bytes, which may be fewer than those up to `end`. `None` while they are being copied.
    #[inline(never)]
    pub(in crate::tagged) fn staged_data(
        &mut self,
        transport: &mut Transport<impl Link, impl Clock>,
        entry: usize,
        end: usize,
    ) -> Result<Option<Span>> {
        let (send, staging) = (&self.sends[entry], &mut self.staging);
        let (data, outbound) = (device_span(send.message.data).take(end), staging.outbound.entry(entry).or_default());
        let ready = outbound.ready(&mut staging.pool, &mut transport.counters, data, send.sent);
        staging.holds_up_a_send |= matches!(ready, Ok(None));
        // The peer may have a part of the message, and can only be told so by losing us.
        ready.inspect_err(|error| transport.fail_peer(send.message.to.index(), error))
    }

    /// Starts copying a short send that waits its turn.
    pub(in crate::tagged) fn stage_early(&mut self, transport: &mut Transport<impl Link, impl Clock>, entry: usize) {
        let message = self.sends[entry].message;
        let protocol = self.limits(message.to).protocol(message.data.len(), message.is_blocking);
        if protocol != Protocol::Rendezvous && self.staging.pool.has_room() {
            // A failure loses the peer, and the news of that ends the send.
            let _ = self.staged_data(transport, entry, message.data.len());
        }
    }

    /// Frees the first window if the fragment just sent, which ends at `end`, was its last.
    pub(in crate::tagged) fn note_staged_fragment(&mut self, counters: &mut Counters, entry: usize, end: usize) {
        let Some(Outbound(windows)) = self.staging.outbound.get_mut(&entry) else { return };
        counters.staging_overlaps += u64::from(windows.iter().any(Window::is_being_copied));
        if windows.front().is_some_and(|first| first.end() == end) {
            self.staging.pool.give_back(windows.pop_front().expect("it is there"));
        }
    }

    pub(in crate::tagged) fn unstage_send(&mut self, entry: usize) {
        let windows = self.staging.outbound.remove(&entry).into_iter().flat_map(|outbound| outbound.0);
        windows.for_each(|window| self.staging.pool.give_back(window));
    }
}
