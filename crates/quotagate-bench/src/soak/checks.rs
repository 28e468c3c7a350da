//! What was checked, how often, and what did not hold.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

const EXAMPLES: usize = 3;

#[derive(Default)]
pub(super) struct Checks(BTreeMap<&'static str, Tally>);

#[derive(Default)]
struct Tally {
    made: u64,
    failed: u64,
    examples: Vec<String>,
}

impl Checks {
    pub(super) fn expect(&mut self, promise: &'static str, holds: bool, detail: impl FnOnce() -> String) {
        let tally = self.0.entry(promise).or_default();
        tally.made += 1;
        tally.failed += u64::from(!holds);
        if !holds && tally.examples.len() < EXAMPLES {
            tally.examples.push(detail());
        }
    }

    pub(super) fn failures(&self) -> u64 {
        self.0.values().map(|tally| tally.failed).sum()
    }

    /// Prints every check, and fails if one did.
    pub(super) fn conclude(self) -> Result<()> {
        println!("\n{:>10} {:>7}", "checked", "failed");
        for (promise, Tally { made, failed, examples }) in &self.0 {
            println!("{made:>10} {failed:>7}  {promise}");
            examples.iter().for_each(|example| println!("{:22}{example}", ""));
        }
        ensure!(self.failures() == 0, "{} checks failed", self.failures());
        Ok(())
    }
}
