//! What goes through the rings. Pieces are given by their offset in the arena's buffers and their region's number.

use super::ring::Record;
use crate::base::wire::{Reader, join};
use crate::device::port::{Contact, Route};
use crate::device::{Completion, Failure, Remote, Sge, Verb};

/// A record's first byte. Requests: a work request, receive buffers, a datagram.
pub const POST: u8 = 1;
pub const RECEIVES: u8 = 2;
pub const DATAGRAM: u8 = 4;
/// Answers, besides datagrams.
pub const COMPLETION: u8 = 5;
pub const NEWS: u8 = 6;

pub const RECEIVES_PER_RECORD: usize = 32;
pub const COMPLETION_BYTES: usize = 28;

#[inline(always)]
pub fn add(record: &mut Record, bytes: &[u8]) {
    record.try_extend_from_slice(bytes).expect("no record is that long");
}

#[inline(always)]
pub fn add_sge(record: &mut Record, Sge { address, len, key }: Sge) {
    add(record, &join::<16>(&[&address.to_le_bytes(), &len.to_le_bytes(), &key.to_le_bytes()]));
}

#[inline(always)]
pub fn read_sge(reader: &mut Reader<'_>) -> Option<Sge> {
    Some(Sge { address: reader.read()?, len: reader.read()?, key: reader.read()? })
}

/// A work request up to its SGEs, or if it is inline, up to its bytes.
pub struct Post {
    pub qp: u32,
    pub id: u64,
    pub verb: Verb,
    pub inline: bool,
    pub signalled: bool,
}

impl Post {
    #[inline(always)]
    pub fn write(&self, record: &mut Record) {
        let (code, at, operands) = match self.verb {
            Verb::Send => (0, None, None),
            Verb::UrgentSend => (1, None, None),
            Verb::Write(at) => (2, Some(at), None),
            Verb::Read(at) => (3, Some(at), None),
            Verb::FetchAdd(at, operand) => (4, Some(at), Some([operand, 0])),
            Verb::CompareSwap { at, compare, swap } => (5, Some(at), Some([compare, swap])),
        };
        let head = [POST, code, self.inline.into(), self.signalled.into()];
        add(record, &join::<16>(&[&head, &self.qp.to_le_bytes(), &self.id.to_le_bytes()]));
        at.into_iter().for_each(|at| add(record, &join::<12>(&[&at.address.to_le_bytes(), &at.key.to_le_bytes()])));
        operands.into_iter().flatten().for_each(|operand| add(record, &operand.to_le_bytes()));
    }

    /// After the first byte, as are the other readers.
    #[inline(always)]
    pub fn read(reader: &mut Reader<'_>) -> Option<Self> {
        let ([code, inline, signalled], qp, id) =
            (reader.read::<[u8; 3]>()?, reader.read::<u32>()?, reader.read::<u64>()?);
        let at = if code < 2 { Remote::default() } else { Remote { address: reader.read()?, key: reader.read()? } };
        let [first, second] = if code < 4 { [0; 2] } else { [reader.read::<u64>()?, reader.read::<u64>()?] };
        let verb = match code {
            0 => Verb::Send,
            1 => Verb::UrgentSend,
            2 => Verb::Write(at),
            3 => Verb::Read(at),
            4 => Verb::FetchAdd(at, first),
            5 => Verb::CompareSwap { at, compare: first, swap: second },
            _ => return None,
        };
        Some(Self { qp, id, verb, inline: inline != 0, signalled: signalled != 0 })
    }
}

#[inline(always)]
pub fn write_completion(cq: u32, &Completion { id, failure, len, qp_number }: &Completion) -> [u8; COMPLETION_BYTES] {
    let (kind, code) = match failure {
        None => (0, 0),
        Some(Failure::Flushed) => (1, 0),
        Some(Failure::NoAnswer) => (2, 0),
        Some(Failure::Refused) => (3, 0),
        Some(Failure::Other(code)) => (4, code),
    };
    join(&[
        &[COMPLETION, kind, 0, 0],
        [cq, code, len, qp_number].map(u32::to_le_bytes).as_flattened(),
        &id.to_le_bytes(),
    ])
}

#[inline(always)]
pub fn read_completion(reader: &mut Reader<'_>) -> Option<(u32, Completion)> {
    let ([kind, _, _], cq, code, len, qp_number): ([u8; 3], u32, u32, u32, u32) =
        (reader.read()?, reader.read()?, reader.read()?, reader.read()?, reader.read()?);
    let failures =
        [None, Some(Failure::Flushed), Some(Failure::NoAnswer), Some(Failure::Refused), Some(Failure::Other(code))];
    Some((cq, Completion { id: reader.read()?, failure: *failures.get(usize::from(kind))?, len, qp_number }))
}

/// The datagram's bytes follow.
pub fn add_route(record: &mut Record, &Route { port, gid, to }: &Route, is_urgent: bool) {
    let head = [DATAGRAM, is_urgent.into(), port, gid];
    add(record, &[&head[..], &to.gid.octets(), &to.lid.to_le_bytes(), &to.service.to_le_bytes()].concat());
}

pub fn read_route(reader: &mut Reader<'_>) -> Option<(Route, bool)> {
    let [is_urgent, port, gid] = reader.read()?;
    let to = Contact { gid: reader.read::<[u8; 16]>()?.into(), lid: reader.read()?, service: reader.read()? };
    Some((Route { port, gid, to }, is_urgent != 0))
}

/// A client's latest wish to be woken, as one word that it overwrites.
#[derive(Clone, Copy)]
pub struct Arming {
    pub serial: u32,
    pub only_urgent: bool,
    /// How many slots of answers it had taken by then.
    pub seen: u32,
}

impl Arming {
    pub fn word(self) -> u64 {
        u64::from(self.serial) << 33 | u64::from(self.only_urgent) << 32 | u64::from(self.seen)
    }

    pub fn from_word(word: u64) -> Self {
        Self { serial: (word >> 33) as u32, only_urgent: word >> 32 & 1 == 1, seen: word as u32 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_formats_are_pinned() {
        let (mut record, verb) = (Record::new(), Verb::Write(Remote { address: 3, key: 4 }));
        Post { qp: 1, id: 2, verb, inline: false, signalled: true }.write(&mut record);
        add_sge(&mut record, Sge { address: 5, len: 6, key: 7 });
        let words = |bytes: &[u8]| bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect::<Vec<_>>();
        assert_eq!(words(&record), [0x0100_0201, 1, 2, 0, 3, 0, 4, 5, 0, 6, 7]);
        let completion = Completion { id: 1, failure: Some(Failure::Other(2)), len: 3, qp_number: 4 };
        assert_eq!(words(&write_completion(5, &completion)), [0x0405, 5, 2, 3, 4, 1, 0]);
        assert_eq!(Arming { serial: 1, only_urgent: true, seen: 2 }.word(), 0x3_0000_0002);
    }
}
