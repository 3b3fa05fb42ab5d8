//! The cursor against a plain list of the places of all bytes.

use super::*;
use crate::base::buffer::Buffer;
use proptest::prelude::*;

impl Description for Vec<Step> {
    fn steps(&self) -> usize {
        self.len()
    }

    unsafe fn step(&self, index: usize) -> Step {
        self[index]
    }
}

/// Blocks of `len` bytes with a gap of one byte after each, in memory that lives for ever.
pub fn with_gaps(memory: Span, len: usize) -> Buffer {
    let count = memory.len() / (len + 1);
    let steps = vec![Step::Blocks(Blocks { offset: 0, count, len, stride: len as isize + 1 })];
    // SAFETY: the blocks lie inside the memory, and the cursor is never freed.
    unsafe { Buffer::scattered(Box::leak(Box::new(Cursor::new(steps, memory.start(), 1, 0))), count * len) }
}

#[derive(Clone, Debug)]
enum Tree {
    Leaf(Blocks),
    Loop(usize, isize, Vec<Tree>),
}

impl Tree {
    fn flatten(&self, steps: &mut Vec<Step>) {
        match self {
            Self::Leaf(blocks) => steps.push(Step::Blocks(*blocks)),
            Self::Loop(repeats, stride, body) => {
                let mut inner = Vec::new();
                body.iter().for_each(|tree| tree.flatten(&mut inner));
                steps.push(Step::Loop { steps: inner.len(), repeats: *repeats, stride: *stride });
                steps.extend(inner);
                steps.push(Step::Blocks(Blocks { offset: isize::MIN / 2, count: 1, len: 1, stride: 0 }));
            }
        }
    }

    fn places(&self, origin: isize, places: &mut Vec<isize>) {
        match *self {
            Self::Leaf(Blocks { offset, count, len, stride }) => places.extend(
                (0..count as isize)
                    .flat_map(|block| (0..len as isize).map(move |at| origin + offset + block * stride + at)),
            ),
            Self::Loop(repeats, stride, ref body) => (0..repeats as isize)
                .for_each(|pass| body.iter().for_each(|tree| tree.places(origin + pass * stride, places))),
        }
    }
}

fn trees() -> impl Strategy<Value = Vec<Tree>> {
    let leaf =
        (-300..300isize, prop_oneof![0..4usize, 0..20usize], prop_oneof![0..17usize, 0..90usize], -150..150isize)
            .prop_map(|(offset, count, len, stride)| Tree::Leaf(Blocks { offset, count, len, stride }));
    let tree = leaf.prop_recursive(3, 8, 3, |inner| {
        (0..5usize, -2000..2000isize, prop::collection::vec(inner, 0..4))
            .prop_map(|(repeats, stride, body)| Tree::Loop(repeats, stride, body))
    });
    prop::collection::vec(tree, 0..4)
}

proptest! {
    #![proptest_config(crate::base::seeded(300))]

    #[test]
    fn pieces_of_any_size_move_exactly_the_layouts_bytes(
        trees in trees(), count in prop_oneof![0..3usize, 0..150usize], extent in -700..700isize,
        pieces in prop::collection::vec(prop_oneof![1..20usize, 1..9000usize], 1..5),
    ) {
        let (mut steps, mut places) = (Vec::new(), Vec::new());
        trees.iter().for_each(|tree| tree.flatten(&mut steps));
        Tree::Loop(count, extent, trees).places(0, &mut places);
        let lowest = places.iter().copied().min().unwrap_or(0) - 1;
        let places: Vec<usize> = places.iter().map(|place| (place - lowest) as usize).collect();
        let bytes: Vec<u8> = (0..places.iter().max().unwrap_or(&0) + 2).map(|at| (at % 251 + 1) as u8).collect();
        let (from, to) = (Span::leak(&bytes), Span::leak(&vec![0; bytes.len()]));
        // SAFETY: both pieces of memory hold every place.
        let [mut source, mut sink] = [from, to].map(|memory| unsafe {
            Cursor::new(steps.clone(), memory.start().wrapping_offset(-lowest), count, extent)
        });
        let packed = Span::leak(&vec![0; places.len() + 3]);
        let in_pieces = |first: usize, transfer: &mut dyn FnMut(Span)| {
            let (mut rest, mut sizes) = (packed, pieces.iter().cycle().skip(first));
            while let size = *sizes.next().unwrap() && rest.len() > 0 {
                transfer(rest.take(size));
                rest = rest.skip(size);
            }
        };
        in_pieces(0, &mut |room| source.pack(room));
        prop_assert!(packed.to_vec() == places.iter().map(|&place| bytes[place]).chain([0; 3]).collect::<Vec<_>>());
        in_pieces(1, &mut |data| sink.unpack(data));
        let mut expected = vec![0; bytes.len()];
        places.iter().for_each(|&place| expected[place] = bytes[place]);
        prop_assert!(to.to_vec() == expected);
    }
}
