//! What a seed picks: hosts with their adapters and settings, from the roomy to the smallest that is legal.

use crate::device::sim::{PERSONALITIES, Personality, Traits};
use fastrand::Rng;

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

fn queue(random: &mut Rng) -> String {
    let (size, count) = (pick(random, &[32, 100, 256, 2048, 12288, 65664]), pick(random, &[1, 1, 2, 3, 8, 64]));
    let (kind, low, window) = (pick(random, &['P', 'S']), random.usize(..count), random.usize(1..=count));
    format!("{kind},{size},{count},{low},{window},{}", random.usize(..=count))
}

fn settings(random: &mut Rng) -> String {
    let mut text = format!(
        "eager_rdma_threshold={} max_eager_rdma={} atomic_domain={} memory_budget={} registration_budget={}",
        pick(random, &[1, 4, 16]),
        pick(random, &[0, 1, 16, 16]),
        pick(random, &["auto", "auto", "cpu", "adapter"]),
        pick(random, &["256k", "1m", "32m"]),
        pick(random, &["0", "64k", "1g"]),
    );
    if random.bool() {
        let [short, send, isend] = [(); 3].map(|()| pick(random, &["0", "100", "4k", "64k"]));
        text += &format!(" rdma_short_limit={short} rdma_send_eager_limit={send} rdma_isend_eager_limit={isend}");
        text += pick(random, &[" tiny_limit=0", ""]);
    }
    if random.u8(..3) == 0 {
        let (window, depth) = (pick(random, &["4k", "20000", "256k"]), pick(random, &[1, 2, 4]));
        text +=
            &format!(" staging_window={window} staging_depth={depth} dmabuf_min={}", pick(random, &["0", "30k", "1m"]));
    }
    if random.bool() {
        let count = pick(random, &[1, 1, 2, 3, 6]);
        text += &format!(" receive_queues={}", (0..count).map(|_| queue(random)).collect::<Vec<_>>().join(":"));
    }
    text += pick(random, &["", "", "", "", " proxy=yes", " proxy=yes proxy_mode=bulk"]);
    // Datagrams can be lost many times in a row.
    text + " probe_ms=60000 connect_timeout_ms=600000 grace_ms=600000"
        + pick(random, &["", "", "", " max_connections=1", " max_connections=0"])
}

fn traits(random: &mut Rng, personality: Personality, rails: u8) -> Traits {
    let mut traits = Traits { rails, bond_members: pick(random, &[1, 1, 1, 2]), ..personality.traits() };
    if random.bool() {
        return Traits { verb_time: Personality::VERB_TIME, ..traits };
    }
    // The other half have less of everything than any adapter that is known.
    let (is_iwarp, adapter) = (traits.adapter.is_iwarp, &mut traits.adapter);
    adapter.most_qps = pick(random, &[3, 8, 4096, 4096]);
    adapter.queue_depth = pick(random, &[16, 40, 4096]);
    adapter.cq_depth = pick(random, &[256, 32767]);
    adapter.write_sges = pick(random, &[1, 4]);
    adapter.read_sges = adapter.read_sges.min(adapter.write_sges);
    adapter.largest_message = pick(random, &[4096, 1 << 30]);
    adapter.reads = pick(random, &[1, 2, 16, 16, u8::from(!is_iwarp)]);
    adapter.has_atomics &= random.u8(..4) > 0;
    traits.largest_inline = pick(random, &[0, 80, 128]);
    traits.pin_limit = pick(random, &[None, None, Some(4 << 20)]);
    traits.refuses_the_hosts_memory = random.u8(..6) == 0;
    traits.page_size = pick(random, &[4 << 10, 4 << 10, 16 << 10, 64 << 10]);
    traits
}

pub fn hosts(random: &mut Rng) -> Vec<(Traits, String)> {
    let (count, personality, rails) =
        (pick(random, &[2, 2, 3, 5]), pick(random, &PERSONALITIES), pick(random, &[1, 2, 2, 3]));
    let (common, differ) = ((traits(random, personality, rails), settings(random)), random.bool());
    let limit = format!(" unexpected_limit={}", pick(random, &["0", "20k", "300k", "64m"]));
    (0..count)
        .map(|_| if differ { (traits(random, personality, rails), settings(random)) } else { common.clone() })
        .map(|(traits, settings)| (traits, settings + &limit))
        .collect()
}
