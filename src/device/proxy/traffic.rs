//! A session's data path: requests from its ring to the device, and completions and events back.

use super::control::News;
use super::records::{
    self, Arming, COMPLETION_BYTES, Post, RECEIVES_PER_RECORD, read_route, read_sge, write_completion,
};
use super::ring::{LONGEST_RECORD, publish};
use super::session::{Pair, Session, Unsent, malformed, require};
use crate::base::error::{Result, Status};
use crate::base::wire::Reader;
use crate::device::{Completions, Device, Event, MOST_SGES, Sge, Verb, Work};
use arrayvec::ArrayVec;
use rustix::net::SendFlags;
use std::sync::atomic::{Ordering::SeqCst, fence};
use std::time::Duration;

/// So that one client's flood leaves others their turn.
pub const REQUESTS_PER_TURN: usize = 32;
/// A client that takes no news has no use for more.
const MOST_NEWS: usize = 4096;
/// The client has been told that its datagram was taken, so a busy port is waited for, within these limits.
const MOST_UNSENT: usize = 256;
const LONGEST_HOLD: Duration = Duration::from_millis(10);

fn cut_short() -> crate::base::error::Error {
    Status::Protocol.because("a request is cut short, or of no known kind")
}

impl<D: Device> Session<D> {
    /// From the client's terms to the device's.
    #[inline(always)]
    fn translate(&self, adapter: usize, reader: &mut Reader<'_>) -> Result<Sge> {
        let Sge { address, len, key } = read_sge(reader).ok_or_else(cut_short)?;
        let address = address.wrapping_add(self.arena.buffers().start().addr() as u64);
        let region = self.regions.get(key as usize).filter(|region| region.adapter == adapter);
        let sge = region.and_then(|region| {
            Some(Sge::new(region.memory.part_at(address, len as usize)?, region.registration.local_key))
        });
        sge.ok_or_else(|| malformed("memory outside its regions"))
    }

    #[inline(always)]
    fn post(&mut self, mut reader: Reader<'_>) -> Result<()> {
        let Post { qp, id, verb, inline, signalled } = Post::read(&mut reader).ok_or_else(cut_short)?;
        let (&Pair { new, adapter, spec, is_connected }, mut sges) = (self.pair(qp)?, ArrayVec::<_, MOST_SGES>::new());
        require(is_connected, "a queue pair that is not connected")?;
        if inline {
            let may_be_inline = matches!(verb, Verb::Send | Verb::UrgentSend | Verb::Write(_));
            require(may_be_inline && reader.0.len() <= new.largest_inline, "bytes that cannot be inline")?;
            let (memory, key) = self.inline[adapter];
            memory.append_bytes(reader.0);
            sges.push(Sge::new(memory.take(reader.0.len()), key));
        }
        while !inline && !reader.0.is_empty() {
            require(sges.len() < spec.sges, "too many SGEs")?;
            sges.push(self.translate(adapter, &mut reader)?);
        }
        if matches!(verb, Verb::FetchAdd(..) | Verb::CompareSwap { .. }) {
            require(matches!(&sges[..], [only] if only.len == 8), "an atomic that is not of one word")?;
        }
        if let Err(error) = self.device.post(new.qp, Work { id, verb, sges: &sges, inline, signalled }) {
            self.report(News::QpFailed(adapter, new.number, error.to_string()));
        }
        Ok(())
    }

    fn post_receives(&mut self, mut reader: Reader<'_>) -> Result<()> {
        let &Pair { new, adapter, .. } = self.pair(reader.read::<u32>().ok_or_else(cut_short)?)?;
        let mut buffers = ArrayVec::<_, RECEIVES_PER_RECORD>::new();
        while let Some(id) = reader.read::<u64>() {
            buffers.try_push((id, self.translate(adapter, &mut reader)?)).map_err(|_| malformed("too many buffers"))?;
        }
        if let Err(error) = self.device.post_receives(new.qp, buffers.into_iter()) {
            self.report(News::QpFailed(adapter, new.number, error.to_string()));
        }
        Ok(())
    }

    fn send_datagram(&mut self, mut reader: Reader<'_>) -> Result<()> {
        let (route, is_urgent) = read_route(&mut reader).ok_or_else(cut_short)?;
        match self.check_route(&route) {
            // A full quota costs the datagram, and not the client's connections.
            Err(error) if error.status() == Status::NoMemory => return Ok(()),
            adapter => adapter?,
        };
        let longest = 128 << route.source(self.device.ports()).0.mtu;
        require(reader.0.len() <= longest, "a datagram that is too long")?;
        self.send_unsent();
        let is_sent = self.unsent.is_empty() && self.device.send_datagram(&route, reader.0, is_urgent);
        if !is_sent && self.unsent.len() < MOST_UNSENT {
            self.unsent.push_back(Unsent { route, bytes: reader.0.into(), is_urgent, since: self.device.now() });
        }
        Ok(())
    }

    /// Returns how many datagrams were waiting, which keeps the daemon awake until there are none.
    #[inline]
    fn send_unsent(&mut self) -> usize {
        let count = self.unsent.len();
        while let Some(Unsent { route, bytes, is_urgent, since }) = self.unsent.front()
            && (self.device.send_datagram(route, bytes, *is_urgent) || self.device.now() - *since > LONGEST_HOLD)
        {
            self.unsent.pop_front();
        }
        count
    }

    /// Returns how many there were. An error ends the session.
    #[inline]
    pub fn take_requests(&mut self, most: usize) -> Result<usize> {
        let outcome = std::mem::replace(&mut self.room, Err(Status::Internal.into()))
            .and_then(|mut room| Ok((self.take_requests_into(&mut room, most)?, room)));
        // The pump and the control thread both come here, and either may be the one to tell the client.
        let count = outcome.as_ref().map(|&(count, _)| count).map_err(Clone::clone);
        self.room = outcome.map(|(_, room)| room);
        count
    }

    #[inline(always)]
    fn take_requests_into(&mut self, room: &mut [u8; LONGEST_RECORD], most: usize) -> Result<usize> {
        let mut count = 0;
        while count < most
            && let Some(record) = self.requests.take(room)
        {
            let mut reader = Reader(record);
            match reader.read::<u8>() {
                Some(records::POST) => self.post(reader)?,
                Some(records::RECEIVES) => self.post_receives(reader)?,
                Some(records::DATAGRAM) => self.send_datagram(reader)?,
                _ => return Err(cut_short()),
            }
            count += 1;
            // A completion that is there at once need not wait for the next request's cache line.
            if count == 1 {
                self.move_completions();
            }
        }
        Ok(count)
    }

    /// One batch from each queue. `None` if the ring has no room for that.
    #[inline]
    fn move_completions(&mut self) -> Option<usize> {
        let mut count = 0;
        for (number, &(cq, _)) in self.cqs.iter().enumerate() {
            let mut batch = Completions::new();
            self.answers.has_room(batch.capacity(), COMPLETION_BYTES).then_some(())?;
            self.device.poll(cq, &mut batch);
            batch.iter().for_each(|completion| _ = self.answers.push(&write_completion(number as u32, completion)));
            count += batch.len();
        }
        Some(count)
    }

    /// Returns whether all have found room.
    pub fn drain_completions(&mut self) -> bool {
        std::iter::repeat_with(|| self.move_completions()).find(|moved| moved.is_none_or(|count| count == 0))
            == Some(Some(0))
    }

    fn report(&mut self, news: News) {
        self.news.extend((self.news.len() < MOST_NEWS).then_some(news));
    }

    fn move_news(&mut self) -> usize {
        let mut count = 0;
        while let Some(news) = self.news.front()
            && self.answers.push(&[&[records::NEWS][..], &serde_json::to_vec(news).expect("it has no map")].concat())
        {
            self.news.pop_front();
            count += 1;
        }
        self.ring_bell();
        count
    }

    /// A bell that is full has been rung.
    fn ring_bell(&self) {
        let _ = rustix::net::send(&self.bell, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    /// After the device's alarm. Whatever that was about, the client may be asleep and want to know.
    pub fn take_events(&mut self) {
        while let Some(event) = self.device.next_event() {
            match event {
                Event::Datagram { port, bytes } => {
                    _ = self.answers.push(&[&[records::DATAGRAM, port][..], &bytes].concat())
                }
                Event::PortChanged { port, is_up } => self.report(News::PortChanged(port, is_up)),
                Event::Readdressed { port } => {
                    self.report(News::Readdressed(port, self.device.ports()[usize::from(port)].lid))
                }
                Event::Connected { adapter, number } => self.report(News::Joined(adapter, number)),
                Event::QpFailed { adapter, number, cause } => {
                    self.report(News::QpFailed(adapter, number, cause.to_string()))
                }
                Event::AdapterFailed { adapter, cause } => self.report(News::AdapterFailed(adapter, cause.to_string())),
            }
        }
        // The client's own arming may come too late for the next urgent completion.
        self.arm(true);
        self.drain_completions();
        self.move_news();
    }

    fn arm(&mut self, only_urgent: bool) {
        self.cqs.iter().for_each(|&(cq, _)| self.device.arm(cq, only_urgent));
    }

    #[cold]
    fn take_arming(&mut self) {
        self.last_arming = self.arena.arming().load_word();
        let Arming { only_urgent, seen, .. } = Arming::from_word(self.last_arming);
        self.arm(only_urgent);
        self.drain_completions();
        // The client may have gone to sleep before these came.
        if !only_urgent && seen != self.answers.next as u32 {
            self.ring_bell();
        }
    }

    /// Makes no system call in steady state. Returns how much it did.
    #[inline]
    pub fn pump(&mut self) -> Result<usize> {
        let requests = self.send_unsent() + self.take_requests(REQUESTS_PER_TURN)?;
        if self.arena.arming().load_word() != self.last_arming {
            self.take_arming();
        }
        let has_news = !self.news.is_empty() && self.answers.has_room(1, super::ring::LONGEST_RECORD);
        Ok(requests + self.move_completions().unwrap_or(0) + if has_news { self.move_news() } else { 0 })
    }

    /// Returns whether the next request or completion will wake the daemon, and nothing waits.
    pub fn try_to_sleep(&mut self) -> bool {
        let before = self.answers.next;
        self.arm(false);
        publish(self.arena.asleep(), 1);
        // Pairs with the fence in `Line::submit`.
        fence(SeqCst);
        let is_drained = self.drain_completions();
        if self.answers.next != before || !is_drained {
            self.ring_bell();
        }
        // With a ring that is full, the daemon looks again from time to time.
        self.is_backed_up = !is_drained || !self.news.is_empty();
        let may_sleep = self.requests.peek().is_none();
        if !may_sleep {
            publish(self.arena.asleep(), 0);
        }
        may_sleep
    }
}
