//! Reading and writing fields. The crate builds only for little-endian hosts, so a packed struct is its own wire format.

use zerocopy::FromBytes;

/// Takes fields off the front of untrusted bytes; each read is `None` once they run out.
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    #[inline(always)]
    pub fn read<T: FromBytes>(&mut self) -> Option<T> {
        let (field, rest) = T::read_from_prefix(self.0).ok()?;
        self.0 = rest;
        Some(field)
    }

    pub fn bytes(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }
}

/// Concatenates the fields, and fills the rest with zeros.
#[inline(always)]
pub fn join<const N: usize>(fields: &[&[u8]]) -> [u8; N] {
    let mut bytes = [0; N];
    let mut at = 0;
    for field in fields {
        bytes[at..at + field.len()].copy_from_slice(field);
        at += field.len();
    }
    bytes
}

/// A digest that catches accidents, not attacks. It is part of the wire format.
#[inline]
pub fn digest(words: impl IntoIterator<Item = u64>) -> u64 {
    words.into_iter().fold(0x243f_6a88_85a3_08d3, |state, word| {
        let mixed = (state ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        mixed ^ (mixed >> 32)
    })
}
