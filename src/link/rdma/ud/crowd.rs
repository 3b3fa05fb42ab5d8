//! Sharing a port's datagram buffers among the peers that are sending to it.

use super::window::LARGEST;
use crate::device::port::MOST_PORTS;
use crate::link::PeerIndex;
use hashbrown::HashSet;

#[derive(Default)]
pub struct Crowd {
    /// The peers that have sent a part since the last tick, and how many did in the tick before.
    senders: HashSet<PeerIndex>,
    earlier: usize,
    /// For each port, the datagrams that the present poll has found.
    found: [usize; MOST_PORTS],
}

impl Crowd {
    pub fn note_sender(&mut self, peer: PeerIndex) {
        self.senders.insert(peer);
    }

    pub fn tick(&mut self) {
        self.earlier = std::mem::take(&mut self.senders).len();
    }

    fn len(&self) -> usize {
        self.senders.len().max(self.earlier).max(1)
    }

    /// Gives each sender's window. A quarter of the buffers is left for acknowledgements, pings and newcomers.
    pub fn window(&self, buffers: usize) -> u8 {
        (buffers * 3 / 4 / self.len()).clamp(1, LARGEST.into()) as u8
    }

    pub fn note_arrival(&mut self, port: u8) {
        self.found[usize::from(port)] += 1;
    }

    /// Says, at the end of a poll, whether a port with so many buffers should have more.
    pub fn wants_more(&mut self, port: u8, buffers: usize) -> bool {
        let found = std::mem::take(&mut self.found[usize::from(port)]);
        found > 0 && (found >= buffers / 2 || 2 * self.len() > buffers)
    }
}
