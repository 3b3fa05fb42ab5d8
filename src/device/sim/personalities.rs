//! Adapters as their drivers' source and their users' listings describe them. docs/adapters.md gives the sources.

use super::Traits;
use crate::device::Adapter;
use crate::device::port::Protocol::{self, InfiniBand, Iwarp, RoceV2};
use std::time::Duration;

#[derive(Clone, Copy)]
pub struct Personality {
    pub name: &'static str,
    protocol: Protocol,
    most_qps: usize,
    out_of_qps: i32,
    inline: usize,
    /// The most SGEs of a write, and of a read.
    sges: (usize, usize),
    has_ud: bool,
    has_atomics: bool,
    reads: u8,
}

const MLX5: Personality = Personality {
    name: "mlx5 InfiniBand",
    protocol: InfiniBand,
    most_qps: 131_072,
    out_of_qps: libc::ENOMEM,
    inline: 512,
    sges: (30, 30),
    has_ud: true,
    has_atomics: true,
    reads: 16,
};
const ROCE: Personality =
    Personality { name: "mlx5 RoCE", protocol: RoceV2, most_qps: 262_144, out_of_qps: libc::EAGAIN, ..MLX5 };
const E810: Personality = Personality {
    name: "E810, Intel's driver",
    most_qps: 4092,
    out_of_qps: libc::EOVERFLOW,
    inline: 101,
    sges: (6, 6),
    has_atomics: false,
    reads: 8,
    ..ROCE
};
const IWARP: Personality = Personality { name: "E810 iWARP", protocol: Iwarp, has_ud: false, ..E810 };

pub const PERSONALITIES: [Personality; 8] = [
    MLX5,
    ROCE,
    E810,
    Personality { name: "E810, Linux's driver", most_qps: 262_144, sges: (13, 13), reads: 127, ..E810 },
    IWARP,
    Personality {
        name: "bnxt_re",
        most_qps: 65_536,
        out_of_qps: libc::ENOMEM,
        inline: 96,
        sges: (6, 6),
        reads: 126,
        ..ROCE
    },
    // Its firmware sets the number of queue pairs and of reads, so those two are guesses.
    Personality { name: "cxgb4", most_qps: 32_768, out_of_qps: libc::ENOMEM, inline: 280, sges: (17, 1), ..IWARP },
    Personality {
        name: "qedr",
        most_qps: 8568,
        out_of_qps: libc::ENOMEM,
        inline: 256,
        sges: (4, 4),
        has_ud: false,
        reads: 32,
        ..E810
    },
];

impl Personality {
    /// Verbs take no time unless the caller sets `verb_time` to this, a quarter of a measured connection.
    pub const VERB_TIME: Duration = Duration::from_micros(220);

    pub fn traits(self) -> Traits {
        let Self { protocol, most_qps, out_of_qps, inline, sges, has_ud, has_atomics, reads, .. } = self;
        let roomy = Traits::roomy(protocol == Iwarp);
        let [write_sges, read_sges] = [sges.0, sges.1].map(|count| count.min(crate::device::MOST_SGES));
        let adapter =
            Adapter { most_qps, write_sges, read_sges, has_atomics, reads, cq_depth: 1 << 20, ..roomy.adapter };
        Traits { adapter, out_of_qps, protocol, by_udp: !has_ud, largest_inline: inline, ..roomy }
    }
}
