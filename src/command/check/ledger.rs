//! The audit: every operation ends exactly once, on its endpoint, and every fragment comes back once, whole and in order.

use crate::base::error::Status;
use crate::transport::{Endpoint, Outcome};
use std::collections::VecDeque;

#[derive(Default)]
pub struct Ledger {
    pub peer: Endpoint,
    /// What each operation is, and whether it has ended.
    operations: Vec<(&'static str, usize, bool)>,
    open: usize,
    awaited_echoes: VecDeque<Vec<u8>>,
    /// The first.
    pub fault: Option<String>,
}

impl Ledger {
    pub fn operations(&self) -> usize {
        self.operations.len()
    }

    pub fn is_settled(&self) -> bool {
        self.open == 0 && self.awaited_echoes.is_empty()
    }

    pub fn note_fault(&mut self, fault: impl ToString) {
        self.fault.get_or_insert_with(|| fault.to_string());
    }

    /// Gives the operation's number.
    pub fn begin(&mut self, kind: &'static str, len: usize) -> usize {
        self.open += 1;
        self.operations.push((kind, len, false));
        self.operations.len() - 1
    }

    pub fn end(&mut self, number: usize, &Outcome { endpoint, status }: &Outcome) {
        let (kind, len, had_ended) = self.operations[number];
        self.operations[number].2 = true;
        self.open -= usize::from(!had_ended);
        let fault = match status {
            _ if had_ended => "completed twice".into(),
            _ if endpoint != self.peer => "completed on another endpoint".into(),
            Status::Ok => return,
            _ => format!("failed: {}", status.text().to_string_lossy()),
        };
        self.note_fault(format!("{kind} of {len} bytes {fault}"));
    }

    pub fn await_echo(&mut self, bytes: Vec<u8>) {
        self.awaited_echoes.push_back(bytes);
    }

    pub fn take_echo(&mut self, from: Endpoint, bytes: &[u8]) {
        let fault = match self.awaited_echoes.pop_front() {
            None => "came back twice".into(),
            Some(_) if from != self.peer => "came back from another endpoint".into(),
            Some(sent) if sent.len() != bytes.len() => format!("came back for one of {}", sent.len()),
            Some(sent) if sent != bytes => "came back changed".into(),
            Some(_) => return,
        };
        self.note_fault(format!("a send of {} bytes {fault}", bytes.len()));
    }

    /// What is missing when the time is up.
    pub fn overdue(&self) -> String {
        match self.operations.iter().find(|&&(.., has_ended)| !has_ended) {
            Some((kind, len, _)) => format!("{kind} of {len} bytes did not complete"),
            None => "a send did not come back".into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PEER: Endpoint = Endpoint(7);

    fn fault_after(events: impl FnOnce(&mut Ledger)) -> String {
        let mut ledger = Ledger { peer: PEER, ..Ledger::default() };
        ledger.begin("a write", 3);
        ledger.await_echo(vec![1, 2]);
        events(&mut ledger);
        ledger.fault.clone().or((!ledger.is_settled()).then(|| ledger.overdue())).unwrap_or_default()
    }

    #[test]
    fn each_kind_of_fault_is_caught() {
        let end = |ledger: &mut Ledger, endpoint, status| ledger.end(0, &Outcome { endpoint, status });
        let well = |ledger: &mut Ledger| end(ledger, PEER, Status::Ok);
        let echo = |ledger: &mut Ledger| ledger.take_echo(PEER, &[1, 2]);
        assert_eq!(fault_after(|ledger| _ = (well(ledger), echo(ledger))), "");
        assert_eq!(fault_after(echo), "a write of 3 bytes did not complete");
        assert_eq!(fault_after(well), "a send did not come back");
        assert!(fault_after(|ledger| _ = (well(ledger), well(ledger))).ends_with("completed twice"));
        assert!(fault_after(|ledger| end(ledger, Endpoint(8), Status::Ok)).ends_with("another endpoint"));
        assert!(fault_after(|ledger| end(ledger, PEER, Status::PeerLost)).contains("failed"));
        assert!(fault_after(|ledger| _ = (echo(ledger), echo(ledger))).ends_with("came back twice"));
        assert!(fault_after(|ledger| ledger.take_echo(Endpoint(8), &[1, 2])).ends_with("another endpoint"));
        assert!(fault_after(|ledger| ledger.take_echo(PEER, &[1])).ends_with("for one of 2"));
        assert!(fault_after(|ledger| ledger.take_echo(PEER, &[1, 3])).ends_with("changed"));
    }
}
