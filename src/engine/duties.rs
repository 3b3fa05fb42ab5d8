//! What the service thread does each time it wakes, and when it asks to wake next. It never runs a host's callback.

use super::{Engine, Platform, State};
use crate::base::gate::Guard;
use crate::base::settings::Key;
use crate::link::router::Routable;
use crate::link::{Lane, Lifecycle, Messaging, PeerIndex, Waiter};
use crate::transport::Endpoint;
use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// After a long sleep, a host that has polled since may have left long ago. A second look after this long tells.
const SECOND_LOOK: Duration = Duration::from_millis(1);
/// One peer's steady requests must not keep new peers from being admitted.
const LONGEST_ROUND: Duration = Duration::from_millis(1);

/// Why the service thread has woken, apart from an adapter's event or a new peer.
#[derive(Clone, Copy, Default)]
pub struct Causes {
    pub was_nudged: bool,
    pub is_tick: bool,
}

/// What the service thread remembers between two rounds.
#[derive(Default)]
pub struct Duties {
    polls_seen: u64,
    awaited: AwaitedPeers,
}

impl Duties {
    /// Gives the longest time for which the thread may sleep. `enter` passes the engine's gate.
    pub fn serve<'a, P: Platform>(
        &mut self,
        engine: &Engine<P>,
        enter: impl Fn() -> Guard<'a, State<P>>,
        causes: Causes,
    ) -> Option<Duration> {
        let (platform, mut state) = (&engine.platform, enter());
        state.link.set_resting(false);
        engine.is_between_hosts.store(state.link.has_been_used_between_hosts(), Relaxed);
        state.windows.attend();
        let done = state.maintain();
        state.activity += done as u64;
        let host_is_away = std::mem::replace(&mut self.polls_seen, state.polls) == state.polls;
        let host_is_inside = !host_is_away || platform.has_sleepers();
        if causes.is_tick {
            let patience = Duration::from_millis(engine.settings.get(Key::GraceMs)) / 8;
            self.awaited.name_to_links(&mut state, host_is_inside, patience);
        }
        state.link.watch(!host_is_away);
        if platform.has_sleepers() && (!state.may_sleep() || done > 0) {
            platform.wake_sleepers();
        }
        let (start, mut last_work) = (state.now(), None);
        while state.polls == self.polls_seen {
            if state.now() - start > LONGEST_ROUND {
                return Some(Duration::ZERO);
            } else if advance(platform, &mut state, host_is_away) {
                last_work = Some(state.now());
            } else if !host_is_away || last_work.is_none_or(|then| state.now() - then >= P::LINGER) {
                state.ask_for_room(Waiter::ServiceThread);
                if !advance(platform, &mut state, host_is_away) {
                    break;
                }
            }
            drop(state);
            state = enter();
        }
        // A connection to another host needs attention while the host is using it, or has a receive pending for it.
        let is_using_networks = state.link.has_been_used_between_hosts()
            && (host_is_inside || state.polls != self.polls_seen || !self.awaited.sources.is_empty());
        let needs_tick = is_using_networks || state.has_unfinished_work() || state.link.needs_maintenance();
        if needs_tick {
            platform.request_tick();
        }
        state.link.set_resting(!needs_tick);
        (causes.was_nudged && !host_is_away && state.link.has_fragment(Lane::Messages)).then_some(SECOND_LOOK)
    }
}

/// Returns whether anything was done.
fn advance<P: Platform>(platform: &P, state: &mut State<P>, host_is_away: bool) -> bool {
    let served = state.counters.requests_served;
    let done = match state.tagged.has_device_requests() {
        true => state.advance_one_sided(),
        false => state.advance() + usize::from(host_is_away && state.take_tagged_fragment()),
    };
    state.counters.requests_served_in_background += state.counters.requests_served - served;
    if done > 0 {
        state.activity += done as u64;
        platform.wake_sleepers();
    } else if state.tagged.has_device_requests() && state.tagged.has_waiting_sends() {
        // The room that such a send waits for may have come, and only the host can use it.
        platform.wake_sleepers();
    }
    done > 0
}

/// Works out which peers the host is waiting for, since links probe only those.
#[derive(Default)]
struct AwaitedPeers {
    /// How much had been done when the host began to wait in vain, and when that was.
    in_vain_since: Option<(u64, Duration)>,
    /// The peers on other hosts that receives were waiting for at the last survey, which is too slow for every tick.
    sources: BTreeSet<PeerIndex>,
    next_survey: Duration,
}

impl AwaitedPeers {
    /// A host that has waited in vain for `patience` may be waiting for any peer, as in a receive from any source.
    fn name_to_links<P: Platform>(&mut self, state: &mut State<P>, host_is_inside: bool, patience: Duration) {
        let (done, now) = (state.activity + state.counters.fragments_received, state.now());
        self.in_vain_since.take_if(|(before, _)| *before != done);
        let in_vain_for = now - self.in_vain_since.get_or_insert((done, now)).1;
        state.link.await_everyone(host_is_inside && in_vain_for >= patience);
        if state.link.has_been_used_between_hosts() && (now >= self.next_survey || !state.tagged.has_receives()) {
            self.sources =
                state.tagged.awaited_sources().filter(|source| source.is_remote()).map(Endpoint::index).collect();
            self.next_survey = now + patience;
        }
        self.sources.iter().for_each(|&peer| state.link.await_peer(peer));
        state.transport.await_peers();
        state.windows.awaited_peers().for_each(|peer| state.transport.link.await_peer(peer.index()));
        state.tagged.await_peers(&mut state.transport.link);
    }
}
