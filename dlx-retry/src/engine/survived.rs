//! Interruptions that this process saw and survived, and which therefore were no crashes.

use std::collections::HashMap;

/// Messages that went to other workers are never claimed, so the list is dropped when it is full.
const CAPACITY: usize = 1 << 16;
/// A handler can break the connection itself, say by blocking the runtime. That must end too.
const MAX_WHILE_RUNNING: u32 = 30;

#[derive(Debug, Default)]
pub(super) struct SurvivedInterruptions(HashMap<u64, Record>);

#[derive(Debug, Default)]
struct Record {
    unclaimed: u32,
    while_running: u32,
}

impl SurvivedInterruptions {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn add(&mut self, fingerprint: u64, running: bool) {
        if self.0.len() >= CAPACITY {
            self.0 = HashMap::new();
        }
        let record = self.0.entry(fingerprint).or_default();
        // Messages with one fingerprint that are lost together count once.
        record.while_running += u32::from(running && record.unclaimed == 0);
        if !running || record.while_running <= MAX_WHILE_RUNNING {
            record.unclaimed += 1;
        }
    }

    pub(super) fn claim(&mut self, fingerprint: u64) -> bool {
        let Some(record) = self
            .0
            .get_mut(&fingerprint)
            .filter(|record| record.unclaimed > 0)
        else {
            return false;
        };
        record.unclaimed -= 1;
        if record.unclaimed == 0 && record.while_running == 0 {
            self.0.remove(&fingerprint);
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn excused_of_100_interruptions(running: bool) -> usize {
        let mut survived = SurvivedInterruptions::default();
        let excused = |_: &u32| {
            survived.add(7, running);
            survived.claim(7)
        };
        (0..100).filter(excused).count()
    }

    #[test]
    fn only_a_message_that_keeps_being_interrupted_while_running_is_suspected_in_the_end() {
        assert_eq!(excused_of_100_interruptions(false), 100);
        assert_eq!(excused_of_100_interruptions(true), 30);
    }

    #[test]
    fn each_record_excuses_one_interruption_of_one_message() {
        let mut survived = SurvivedInterruptions::default();
        survived.add(7, true);
        assert_eq!(
            [survived.claim(8), survived.claim(7), survived.claim(7)],
            [false, true, false]
        );
    }
}
