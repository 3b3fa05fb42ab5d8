//! Giving ranks their orders, and collecting the replies in the order of the orders.

use crate::base::error::Result;
use crate::command::job::{Job, out_of_turn};
use crate::command::orders::{Order, Reply};
use crate::command::output::show_progress;
use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

/// A rank may take this long beyond a trial's own time, to probe before it and to close after it.
const SLACK: Duration = Duration::from_secs(120);

/// An order for the rank `from`, which also keeps the host of the rank `to` busy.
pub struct Turn {
    pub from: usize,
    pub to: usize,
    pub order: Order,
}

/// Runs each turn while its two hosts do nothing else.
pub fn take_turns(job: &mut Job, turns: Vec<Turn>, seconds: u64, what: &str) -> Result<Vec<Reply>> {
    let hosts: Vec<_> = job.ranks.iter().map(|rank| rank.host.clone()).collect();
    let (mut waiting, mut running) = (Vec::from_iter(0..turns.len()), Vec::<usize>::new());
    let (hosts_of, mut replies) = (|at: usize| [&hosts[turns[at].from], &hosts[turns[at].to]], BTreeMap::new());
    while replies.len() < turns.len() {
        show_progress(&format!("{} of {} {what} tested", replies.len(), turns.len()));
        let mut busy: HashSet<_> = running.iter().flat_map(|&at| hosts_of(at)).collect();
        waiting.retain(|&at| {
            let is_free = !hosts_of(at).iter().any(|host| busy.contains(host));
            if is_free {
                job.order(turns[at].from, &turns[at].order);
                busy.extend(hosts_of(at));
                running.push(at);
            }
            !is_free
        });
        let outcome = job.next_reply(Duration::from_secs(seconds) + SLACK);
        show_progress("");
        let (rank, reply) = outcome?;
        replies.insert(running.extract_if(.., |at| turns[*at].from == rank).next().ok_or_else(out_of_turn)?, reply);
    }
    Ok(replies.into_values().collect())
}

/// Runs all turns at once. No rank may have two.
pub fn together(job: &mut Job, turns: &[Turn], seconds: u64) -> Result<Vec<Reply>> {
    turns.iter().for_each(|turn| job.order(turn.from, &turn.order));
    let replies = turns.iter().map(|_| job.next_reply(Duration::from_secs(seconds) + SLACK));
    let mut replies = replies.collect::<Result<BTreeMap<_, _>>>()?;
    turns.iter().map(|turn| replies.remove(&turn.from).ok_or_else(out_of_turn)).collect()
}
