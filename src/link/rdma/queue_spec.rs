//! The receive queues: their sizes and counts, in the syntax of openib's `receive_queues`.

use super::wire::header::MOST_QUEUES;
use crate::base::settings::{LARGEST_FRAGMENT, parse_bytes};

const SMALLEST_BUFFER: usize = 32;
/// Even with every queue this deep, fewer fragments are in flight than half of what 16-bit sequence numbers can count.
const MOST_FOR_ONE_PEER: usize = 4096;
const MOST_SHARED: usize = 32768;
const DEFAULT_COUNT: usize = 256;
/// The first queue also takes control messages and one-sided requests, so its buffers hold at least this much.
pub const SMALLEST_FIRST_BUFFER: usize = 496;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueSpec {
    /// Whether peers draw their buffers from one pool as they need them, and do not each hold the full count.
    pub is_shared: bool,
    /// The largest fragment that a buffer holds, without ferrule's header.
    pub size: usize,
    /// The most buffers: for each peer, or for all if shared.
    pub count: usize,
    /// Freed buffers are posted again this many at a time, at most.
    pub batch: usize,
    /// If shared, the most credits for one peer. Otherwise how many gather before a message is sent only for them.
    pub window: usize,
    /// How many buffers a shared queue starts with.
    pub initial: usize,
}

impl QueueSpec {
    fn parse(text: &str) -> Result<Self, String> {
        let mut fields = text.split(',').map(str::trim);
        let is_shared = match fields.next().unwrap_or_default() {
            "p" => false,
            "s" | "x" => true,
            _ => return Err("a queue begins with P or S".into()),
        };
        let number = |field: &str| match field {
            "" => Ok(None),
            _ => parse_bytes(field).map(|value| Some(value as usize)).ok_or(format!("{field:?} is not a number")),
        };
        let numbers = fields.map(number).collect::<Result<Vec<_>, _>>()?;
        let field = |at: usize| numbers.get(at).copied().flatten();
        let (size, count) = (field(0).unwrap_or(0), field(1).unwrap_or(DEFAULT_COUNT));
        let (most, most_fields) = if is_shared { (MOST_SHARED, 6) } else { (MOST_FOR_ONE_PEER, 5) };
        if !(2..=most_fields).contains(&numbers.len()) {
            return Err(format!("a queue has a size, a count and at most {} more numbers", most_fields - 2));
        } else if size < SMALLEST_BUFFER {
            return Err(format!("a buffer has at least {SMALLEST_BUFFER} bytes"));
        } else if !(1..=most).contains(&count) {
            return Err(format!("such a queue has from 1 to {most} buffers"));
        }
        let low = field(2).unwrap_or(count - (count / 4).max(1));
        if low >= count {
            return Err("the low mark must be below the count".into());
        } else if field(3) == Some(0) {
            return Err("the fourth number must not be 0".into());
        } else if is_shared && field(4).max(field(5)) > Some(count) {
            return Err("the fifth and sixth numbers must not be above the count".into());
        }
        let window = field(3).unwrap_or(if is_shared { low / 4 } else { 2 * (count - low) });
        let (size, initial) = (size.min(LARGEST_FRAGMENT), field(4).unwrap_or(count / 4));
        Ok(Self { is_shared, size, count, batch: count - low, window, initial }.with_count(count))
    }

    /// Changes the count, and lowers the other numbers as far as their rules demand.
    pub fn with_count(self, count: usize) -> Self {
        let window = if self.is_shared { self.window } else { self.window * count / self.count };
        let [batch, window, initial] =
            [self.batch, window.min(MOST_FOR_ONE_PEER), self.initial].map(|each| each.clamp(1, count));
        Self { count, batch, window, initial, ..self }
    }

    /// The most credits that one peer can hold.
    pub fn most_for_a_peer(&self) -> usize {
        if self.is_shared { self.window } else { self.count }
    }
}

/// Gives the queues by rising size. The error says which rule was broken.
pub fn parse(text: &str) -> Result<Vec<QueueSpec>, String> {
    let text = text.to_ascii_lowercase();
    let queues = text.split(':').map(str::trim).filter(|queue| !queue.is_empty());
    let mut queues = queues.map(QueueSpec::parse).collect::<Result<Vec<_>, _>>()?;
    if !(1..=MOST_QUEUES).contains(&queues.len()) {
        return Err(format!("there are from 1 to {MOST_QUEUES} queues"));
    }
    queues.sort_by_key(|queue| queue.size);
    Ok(queues)
}

/// Cuts counts, and then sizes, until the queues fit in so many bytes. Returns whether anything was cut.
pub fn shrink_to(queues: &mut [QueueSpec], bytes: usize) -> bool {
    const FEWEST: usize = 2;
    let mut has_cut = false;
    while queues.iter().map(|queue| queue.size * queue.count).sum::<usize>() > bytes {
        let Some(queue) = queues.iter_mut().max_by_key(|queue| queue.size * queue.count) else { break };
        if queue.count > FEWEST {
            *queue = queue.with_count((queue.count / 2).max(FEWEST));
        } else if queue.size / 2 >= SMALLEST_BUFFER {
            queue.size /= 2;
        } else {
            break;
        }
        has_cut = true;
    }
    queues.sort_by_key(|queue| queue.size);
    has_cut
}

/// Writes the queues in the syntax that `parse` reads.
pub fn spell(queues: &[QueueSpec]) -> String {
    let spell = |queue: &QueueSpec| {
        let QueueSpec { size, count, batch, window, .. } = queue;
        format!("{},{size},{count},{},{window}", if queue.is_shared { 'S' } else { 'P' }, count - batch)
    };
    queues.iter().map(spell).collect::<Vec<_>>().join(":")
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn strings_from_real_sites_are_read() {
        for (text, meaning) in [
            ("P,65536,120,64,32", "P,65536,120,64,32"),
            (" p, 64K ,64:", "P,65536,64,48,32"),
            ("P,128,64,32,32,32:S,2048,1024,128,32", "P,128,64,32,32:S,2048,1024,128,32"),
            ("P,65536,256,192,128:S,128,256,192,128", "S,128,256,192,128:P,65536,256,192,128"),
            ("S,128,256:S,131072,", "S,128,256,192,48:S,65664,256,192,48"),
            ("X,2048,256,128,32", "S,2048,256,128,32"),
            ("P,32768,128,96,64", "P,32768,128,96,64"),
            ("P,32,1", "P,32,1,0,1"),
        ] {
            assert_eq!(spell(&parse(text).unwrap()), meaning);
        }
    }

    #[test]
    fn long_strings_from_real_sites_keep_every_queue() {
        for text in [
            "S,128,256,192,128:S,2048,1024,1008,64:S,12288,1024,1008,64:S,65536,1024,1008,64",
            "P,128,64,32,32,32:S,2048,1024,128,32:S,12288,1024,128,32:S,65536,1024,128,32",
            "P,65536,256,192,128:S,128,256,192,128:S,2048,1024,1008,64:S,12288,1024,1008,64:S,65536,1024,1008,64",
            "S,128,256:S,2048,256:S,12288,256:S,65536,256",
            "X,128,256,192,128:X,2048,256,128,32:X,12288,256,128,32:X,65536,256,128,32",
        ] {
            assert_eq!(parse(text).unwrap().len(), text.split(':').count());
        }
    }

    #[test]
    fn each_broken_rule_is_named() {
        for (text, rule) in [
            ("Q,128,4", "begins with P or S"),
            ("P,128", "a size, a count"),
            ("P,128,many", "\"many\" is not a number"),
            ("P,8,4", "at least 32"),
            ("P,128,5000", "from 1 to 4096"),
            ("S,128,4,4", "low mark"),
            ("P,128,4,2,0", "fourth"),
            ("S,128,4,2,1,5", "fifth"),
            (&["P,128,4"; 7].join(":"), "from 1 to 6 queues"),
        ] {
            assert!(parse(text).unwrap_err().contains(rule), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::base::seeded(3000))]

        #[test]
        fn whatever_is_read_is_legal_and_can_be_made_to_fit(
            text in "([PSx](,[0-9]{0,2}[0k]?){2,5}:){1,3}", bytes in 1000..100_000usize,
        ) {
            if let Ok(mut queues) = parse(&text) {
                shrink_to(&mut queues, bytes);
                prop_assert!(queues.iter().map(|queue| queue.size * queue.count).sum::<usize>() <= bytes);
                prop_assert_eq!(spell(&parse(&spell(&queues)).unwrap()), spell(&queues));
                prop_assert!(queues.iter().all(|queue| queue.window <= queue.count && queue.initial <= queue.count));
            }
        }
    }
}
