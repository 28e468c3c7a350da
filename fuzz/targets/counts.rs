//! Requests on counters that are saved and restored, and on a ledger. Both must count as memory does, and
//! must go on counting after damage.
#![no_main]

use std::collections::BTreeMap;
use std::sync::LazyLock;

use quotagate_core::{Counters, Ledger, Now, Plan, Policy};
use quotagate_fuzz::{Damage, EVERY_ALGORITHM, NOW, check_answer, damaged, load, plan_from};

static POLICY: LazyLock<Policy> = LazyLock::new(|| load(EVERY_ALGORITHM).unwrap());

struct Memory(Counters, Policy);

impl Memory {
    fn new() -> Self {
        let (counters, mut policy) = (Counters::new(1 << 24), POLICY.clone());
        counters.adopt(&mut policy);
        Self(counters, policy)
    }

    fn charge(&self, client: u8, now: Now) -> Plan {
        let mut plan = plan_from(&self.1, client);
        self.0.charge(&self.1, &mut plan, now);
        plan
    }

    fn save(&self, now: Now) -> Vec<u8> {
        let mut saved = Vec::new();
        self.0.save(now, &mut saved).unwrap();
        saved
    }
}

/// The rows of a database.
#[derive(Default)]
struct Rows(BTreeMap<Vec<u8>, Vec<u8>>);

impl Rows {
    fn charge(&mut self, client: u8, now: Now) -> Plan {
        let (mut plan, mut ledger) = (plan_from(&POLICY, client), Ledger::new(self.0.clone(), now.wall));
        ledger.charge(&POLICY, &mut plan, false);
        self.0.extend(ledger.changes().map(|(id, state, _)| (id, state)));
        plan
    }
}

fn figures(plan: &Plan) -> Vec<(bool, u64, i64)> {
    plan.claims.iter().map(|claim| (claim.fits, claim.used, claim.reset)).collect()
}

libfuzzer_sys::fuzz_target!(|input: (Vec<(u8, u16)>, Damage)| {
    let (memory, mut rows, mut now) = (Memory::new(), Rows::default(), NOW);
    for &(client, millis) in input.0.iter().take(24) {
        now = Now::at(now.wall + i64::from(millis) * 999);
        assert_eq!(figures(&rows.charge(client, now)), figures(&memory.charge(client, now)));
    }
    let (saved, restored) = (memory.save(now), Memory::new());
    restored.0.restore(&saved[..], now, 0).unwrap();
    for client in 0..4 {
        assert_eq!(figures(&restored.charge(client, now)), figures(&memory.charge(client, now)));
    }

    let restored = Memory::new();
    restored.0.restore(&damaged(&saved, &input.1)[..], now, 0);
    rows.0.values_mut().for_each(|state| *state = damaged(state, &input.1));
    for client in 0..8 {
        now = Now::at(now.wall + 9_000_000);
        check_answer(&restored.1, &restored.charge(client, now), now);
        check_answer(&POLICY, &rows.charge(client, now), now);
    }
    restored.0.sweep_some(now);
});
