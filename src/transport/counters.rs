//! What an engine has done, by name.

use super::Transport;
use crate::link::Link;
use std::ffi::CStr;

macro_rules! counters {
    (totals: $($total:ident),*; of_the_link: $($linked:ident),*; levels: $($level:ident($transport:ident) = $value:expr),*;) => {
        #[derive(Default)]
        pub struct Counters { $(pub $total: u64),* }

        pub const COUNTER_NAMES: &[&CStr] = &[$(name(concat!(stringify!($total), "\0")),)* $(name(concat!(stringify!($linked), "\0")),)* $(name(concat!(stringify!($level), "\0"))),*];

        impl<L: Link, C> Transport<L, C> {
            /// In the order of `COUNTER_NAMES`.
            pub fn counters(&self) -> [u64; COUNTER_NAMES.len()] {
                let link = self.link.counters();
                [$(self.counters.$total,)* $(link.$linked,)* $({ let $transport = self; $value as u64 }),*]
            }
        }
    };
}

const fn name(terminated: &'static str) -> &'static CStr {
    match CStr::from_bytes_with_nul(terminated.as_bytes()) {
        Ok(name) => name,
        Err(_) => unreachable!(),
    }
}

// docs/c-api.md says what each one counts.
counters! {
    totals: fragments_sent, bytes_sent, fragments_received, bytes_received, fragments_backlogged, puts, gets, atomics,
        single_copy_bytes, requests_served, requests_served_in_background, nudges, sleeps, peers_lost,
        tiny_messages, tiny_bytes, short_messages, short_bytes, eager_messages, eager_bytes, rendezvous_messages,
        rendezvous_bytes, starved_messages, unexpected_messages, unexpected_bytes,
        staged_bytes, staging_overlaps, staging_buffers, dmabuf_bytes, window_requests, layouts_sent, mapped_bytes,
        collectives, collectives_passed_down, collective_memory;
    of_the_link: work_requests, send_completions, receive_completions, control_messages, credit_stalls, ring_fragments,
        fragments_coalesced, rdma_bytes, adapter_atomics, pins, pins_reused, connections_made, striped_bytes, bulk_bytes, failovers, fragments_interrupted,
        transfers_interrupted, datagrams_sent, datagrams_resent, pinned_bytes, connections, datagram_peers,
        tcp_bytes_sent, tcp_bytes_received, tcp_bytes_in_place, tcp_writes, tcp_connections_made, shm_bytes_sent, rdma_bytes_sent;
    levels: peers(transport) = transport.peers.len(), descriptors(transport) = transport.pool.blocks_in_use(),
        registrations(transport) = transport.regions.len();
}

impl<L: Link, C> Transport<L, C> {
    pub fn counters_as_text(&self) -> String {
        let pairs = COUNTER_NAMES.iter().zip(self.counters());
        pairs.map(|(name, value)| format!("{}={value}", name.to_string_lossy())).collect::<Vec<_>>().join(" ")
    }
}

impl Counters {
    #[inline(always)]
    pub fn count_received(&mut self, count: usize, bytes: usize) {
        self.fragments_received += count as u64;
        self.bytes_received += bytes as u64;
    }

    #[inline(always)]
    pub fn count_sent(&mut self, bytes: usize) {
        self.fragments_sent += 1;
        self.bytes_sent += bytes as u64;
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_counter_is_documented() {
        for name in super::COUNTER_NAMES.iter().map(|name| name.to_str().unwrap()) {
            assert!(include_str!("../../docs/c-api.md").contains(&format!("`{name}`")), "{name}");
        }
    }
}
