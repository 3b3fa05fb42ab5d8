//! The commonest calls, with nothing else in their code. Each may decline for any reason, and the general call follows.
#![allow(unsafe_code)]

use super::access::{Action, Sides};
use super::operation::Rank;
use super::origin::stuck;
use super::request::SHORT;
use super::shape::{Shape, Walk};
use super::state::{Access, Common, NO_STREAM, View, Window};
use super::stream::Drain;
use super::wire::{Command, Form, REQUEST, RequestHead};
use crate::base::clock::Clock;
use crate::base::span::Span;
use crate::base::wire::join;
use crate::link::Link;
use crate::transport::Transport;
use zerocopy::IntoBytes;

impl<L: Link, C: Clock> View<'_, L, C> {
    /// An operation without a request that is contiguous on all sides. Its source is not used afterwards.
    #[inline(always)]
    pub fn issue_quickly(
        &mut self,
        action: Action,
        (rank, displacement): (Rank, isize),
        buffers: [Span; 2],
        len: usize,
    ) -> bool {
        let window = &*self.window;
        let Some(member) = window.members.get(rank).filter(|member| window.admits(member)) else { return false };
        let Some(offset) = displacement.checked_mul(member.unit as isize) else { return false };
        if len == 0 || !action.is_valid(len) || !(Shape::Flat(len).fits(offset, member.len) || window.is_dynamic()) {
            return false;
        } else if let Some(slot) = member.slot() {
            let Some(memory) = window.segment.part(member.start.wrapping_add_signed(offset), len) else { return false };
            let [window, source, result] =
                &mut [memory, buffers[0], buffers[1]].map(|span| std::mem::ManuallyDrop::new(Walk::Flat(span)));
            if !self.common.tools.applier.apply(
                action,
                Sides { window, source, result },
                len,
                self.window.target.context(slot),
            ) {
                self.window.failure = Some(stuck());
            }
            self.transport.counters.mapped_bytes += len as u64;
        } else if !Self::send_quickly(
            self.window,
            self.common,
            self.transport,
            action,
            (rank, offset),
            buffers[0],
            buffers[1],
            len,
        ) {
            return false;
        }
        self.count(action);
        true
    }

    /// It takes the view and the buffers apart, as its caller would otherwise store them on the way to mapped memory too.
    #[inline(never)]
    #[allow(clippy::too_many_arguments)]
    fn send_quickly(
        window: &mut Window,
        common: &mut Common,
        transport: &mut Transport<L, C>,
        action: Action,
        (rank, offset): (Rank, isize),
        source: Span,
        result: Span,
        len: usize,
    ) -> bool {
        let (member, source) = (&window.members[rank], source.take(action.source_len(len)));
        let (to, command) = (member.endpoint, Command::new(Some(action), Form::Flat, offset, len, false));
        let may_suit_the_adapter =
            matches!(action, Action::Put | Action::Get) && to.is_remote() && !transport.streams_to(to);
        if len > SHORT || rank == window.rank || may_suit_the_adapter {
            return false;
        } else if member.stream != NO_STREAM {
            return common.streams[member.stream as usize].gather_quickly(
                command,
                source,
                action.fetches().then_some(result),
            );
        }
        // The request is sent first, so that it travels while its stream is being made.
        let (stream, reply_len) =
            (common.streams.vacant_key() as u32, if action.fetches() { len as u16 + 1 } else { 0 });
        let head = RequestHead { window: member.id, stream, reply_len, lock: 0, unlock: 0 };
        let heads: [u8; size_of::<RequestHead>() + size_of::<Command>()] = join(&[head.as_bytes(), command.as_bytes()]);
        // SAFETY: a link copies the parts before it returns, and keeps neither.
        let parts = [unsafe { Span::of(&heads) }, source];
        if !common.tools.outbox.is_empty() || !transport.send_one_sided_quickly(to, REQUEST, parts) {
            return false;
        }
        transport.counters.window_requests += 1;
        let index = View { window, common, transport }.new_stream(rank, to);
        common.streams[index].note_sent(head, heads.len() + source.len());
        if action.fetches() {
            common.streams[index].expect(Walk::Flat(result), len, None);
        }
        true
    }

    /// A flush that has nothing to wait for or to report.
    #[inline(always)]
    pub fn flush_quickly(&mut self, rank: Rank, drain: Drain) -> bool {
        let is_settled =
            |member: &super::state::Member| member.stream == NO_STREAM && !matches!(member.access, Access::Wanted(_));
        self.window.members.get(rank).is_some_and(is_settled)
            && self.window.failure.is_none()
            && self.begin_flush(drain).is_ok()
    }
}
