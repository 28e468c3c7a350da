//! What one request asks of which counters.

use smallvec::SmallVec;

use crate::matching::{Hit, Matched};
use crate::policy::{Budget, Cost, Count, Per, Policy, WhenSpent, Who};
use crate::subject::{Part, Subject, SubjectBytes, write_address};
use crate::time::Micros;

/// Someone who has signed in.
pub trait Caller: Sync {
    /// The user's id.
    fn user(&self) -> &str;

    /// The id of the key that was sent: never its secret.
    fn key(&self) -> Option<&str> {
        None
    }

    /// The user's organisation.
    fn org(&self) -> Option<&str> {
        None
    }

    /// Whether the user has a role.
    fn has_role(&self, _role: &str) -> bool {
        false
    }

    /// The key's own figure, for budgets with `key_default`.
    fn key_limit(&self) -> Option<u64> {
        None
    }

    /// The figure that was negotiated with this user for a budget.
    fn negotiated_limit(&self, _budget: &str) -> Option<u64> {
        None
    }
}

/// Who pays for a request.
#[derive(Clone, Copy)]
pub enum Party<'a> {
    /// No one has signed in.
    Anonymous,
    /// The request is about to be turned away. It costs 1, and only its address's counters pay, so
    /// that it cannot spend what others share.
    Stranger,
    /// A signed-in caller.
    SignedIn(&'a dyn Caller),
}

impl<'a> Party<'a> {
    /// The caller, if one has signed in.
    pub fn caller(self) -> Option<&'a dyn Caller> {
        match self {
            Self::SignedIn(caller) => Some(caller),
            _ => None,
        }
    }
}

/// How a claim takes part in the verdict.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// Refuses when there is no room, and is charged only if the request passes.
    #[default]
    Enforce,
    /// Refuses when there is no room, and is charged even if another claim refuses.
    Attempt,
    /// Never refuses, and is charged if the request passes and there is room.
    Observe,
    /// Never refuses, and is charged whether there is room or not.
    Overdraw,
    /// Never refuses, and if the request passes is charged as much of its cost as there is room for.
    Partial,
    /// Only reads the counter.
    Peek,
}

/// One counter's part in a request: what is asked, and after the charge, what came of it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Claim {
    /// The budget's position in [`Policy::budgets`].
    pub budget: u32,
    pub(crate) subject: u32,
    /// How it takes part in the verdict.
    pub mode: Mode,
    /// This caller's figure.
    pub limit: u64,
    /// The units asked for.
    pub cost: u64,
    /// Whether there was room for the cost.
    pub fits: bool,
    /// The units charged.
    pub granted: u64,
    /// The units spent, with those just granted.
    pub used: u64,
    /// The time until more units arrive; on a refusal, until the cost fits.
    pub reset: Micros,
    /// The most that the counter holds.
    pub capacity: u64,
    /// Names the charge in a refund, to the store that made it.
    pub stamp: Micros,
    /// Whether no live request stands behind it: see [`Plan::lease`].
    pub leased: bool,
}

impl Claim {
    /// The stamp of a refund that names no charge, and so undoes the newest.
    pub const NEWEST: Micros = Micros::MIN;

    /// The units left.
    pub fn remaining(&self) -> u64 {
        self.capacity.saturating_sub(self.used)
    }

    /// Whether this claim can refuse a request.
    pub fn can_refuse(&self) -> bool {
        matches!(self.mode, Mode::Enforce | Mode::Attempt)
    }

    pub(crate) fn has_room(&self) -> bool {
        self.cost <= self.remaining()
    }

    /// Whether it would refuse the request if that came now.
    #[inline]
    pub fn blocks(&self) -> bool {
        self.can_refuse() && !self.has_room()
    }

    pub(crate) fn grant(&self, admitted: bool) -> u64 {
        let charged = match self.mode {
            Mode::Enforce | Mode::Observe => admitted && self.has_room(),
            Mode::Attempt => self.has_room(),
            Mode::Overdraw => true,
            Mode::Partial if admitted => return self.cost.min(self.remaining()),
            Mode::Partial | Mode::Peek => false,
        };
        if charged { self.cost } else { 0 }
    }

    /// How little must be spent for the moment that `reset` names to have come.
    pub(crate) fn reset_target(&self, admitted: bool) -> u64 {
        match self.capacity.checked_sub(self.cost) {
            Some(target) if !admitted && self.blocks() => target,
            Some(target) if self.mode == Mode::Peek && !self.has_room() => target,
            _ => self.used.min(self.capacity).saturating_sub(1),
        }
    }
}

/// The claims of one request.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// In the order of the policy's budgets.
    pub claims: Vec<Claim>,
    /// The distinct subjects, back to back, and where each ends.
    subjects: SubjectBytes,
    ends: SmallVec<[u32; 4]>,
}

impl Plan {
    /// Whose counter a claim is on.
    pub fn subject(&self, claim: &Claim) -> Subject<'_> {
        Subject(pieces(&self.subjects, &self.ends).nth(claim.subject as usize).unwrap_or_default())
    }

    /// Says that whoever asks may never be heard from again. Its `concurrent` slots then lapse after
    /// their window unless they are given back, and it always gets a receipt.
    pub fn lease(&mut self) {
        self.claims.iter_mut().for_each(|claim| claim.leased = true);
    }

    pub(crate) fn split(&mut self) -> (&mut [Claim], impl ExactSizeIterator<Item = &[u8]>) {
        (&mut self.claims, pieces(&self.subjects, &self.ends))
    }

    /// Takes the bytes written since the last subject as a subject, and returns its position.
    fn finish_subject(&mut self) -> u32 {
        let start = self.ends.last().map_or(0, |&end| end as usize);
        let known = pieces(&self.subjects, &self.ends).position(|known| known == &self.subjects[start..]);
        match known {
            Some(_) => self.subjects.truncate(start),
            None => self.ends.push(self.subjects.len() as u32),
        }
        known.unwrap_or(self.ends.len() - 1) as u32
    }
}

fn pieces<'a>(bytes: &'a [u8], ends: &'a [u32]) -> impl ExactSizeIterator<Item = &'a [u8]> {
    let mut start = 0;
    ends.iter().map(move |&end| &bytes[std::mem::replace(&mut start, end as usize)..end as usize])
}

impl Policy {
    /// Works out the counters, figures and costs of a request. A budget of rows is asked for 1.
    #[inline]
    pub fn plan(&self, matched: &Matched, party: Party) -> Plan {
        self.plan_covered(matched, party, Budget::covers)
    }

    /// Like [`Self::plan`], for a request whose rows have been counted. `rows` gives the cost for a
    /// budget of rows, and one that is asked for none has no claim.
    pub fn plan_rows(&self, matched: &Matched, party: Party, rows: impl Fn(&Budget) -> u64) -> Plan {
        let cost = |budget: &Budget| budget.rows().map(|_| rows(budget));
        // A budget that is asked for nothing holds nothing back.
        let mut plan = self.plan_covered(matched, party, |budget| budget.covers() && cost(budget) != Some(0));
        plan.claims.retain_mut(|claim| {
            claim.cost = cost(self.budget_of(claim)).unwrap_or(claim.cost);
            claim.cost > 0
        });
        plan
    }

    #[inline]
    fn plan_covered(&self, matched: &Matched, party: Party, covers: impl Fn(&Budget) -> bool) -> Plan {
        let mut planner = Planner { policy: self, matched, party, plan: Plan::default(), last: None };
        if matched.exempt {
            return planner.plan;
        }
        planner.plan.claims = Vec::with_capacity(matched.hits.len() + 1);
        let applying = || matched.hits.iter().filter(|hit| applies(self.budget_at(hit), matched, party));
        for hit in applying() {
            planner.claim(hit);
        }
        // However the upstream reads the request, some budget must stand in its way.
        let covered = |reading| applying().any(|hit| hit.holds_for(reading) && covers(self.budget_at(hit)));
        if !(0..matched.readings).all(covered) {
            planner.claim(&Hit::everywhere(self.default_budget()));
        }
        planner.plan
    }

    fn budget_at(&self, hit: &Hit) -> &Budget {
        &self.budgets[hit.budget as usize]
    }
}

#[inline]
fn applies(budget: &Budget, matched: &Matched, party: Party) -> bool {
    let for_party = match party {
        Party::SignedIn(_) => budget.who != Some(Who::Anonymous),
        Party::Anonymous => budget.who != Some(Who::SignedIn),
        Party::Stranger => {
            budget.who != Some(Who::SignedIn) && budget.per.intersects(Per::CALLER.with(Per::ADDRESS))
        }
    };
    for_party && (!matched.preflight || budget.count == Count::Attempts)
}

struct Planner<'a, 'm> {
    policy: &'a Policy,
    matched: &'a Matched<'m>,
    party: Party<'a>,
    plan: Plan,
    /// The previous claim's subject, which the next one usually shares.
    last: Option<(Per, u32)>,
}

impl Planner<'_, '_> {
    #[inline(always)]
    fn claim(&mut self, hit: &Hit) {
        let budget = self.policy.budget_at(hit);
        let caller = self.party.caller();
        let per = budget.per.for_caller(caller);
        let subject = match self.last {
            Some((last, subject)) if last == per && !per.intersects(Per::ITEM.with(Per::ENDPOINT)) => subject,
            _ => self.subject(per, caller, hit),
        };
        self.last = Some((per, subject));
        let mut same_budget = self.plan.claims.iter().rev().take_while(|claim| claim.budget == hit.budget);
        if same_budget.any(|claim| claim.subject == subject) {
            return;
        }
        let mode = match (budget.when_spent, &budget.count) {
            (WhenSpent::Shadow | WhenSpent::Flag, _) => Mode::Observe,
            (WhenSpent::Trim, _) => Mode::Partial,
            (WhenSpent::Refuse, Count::Attempts) => Mode::Attempt,
            (WhenSpent::Refuse, _) => Mode::Enforce,
        };
        let cost = match (&budget.cost, self.party) {
            (Cost::Units(units), Party::Anonymous | Party::SignedIn(_)) if !self.matched.preflight => *units,
            _ => 1,
        };
        let limit = budget.limit_for(caller);
        self.plan.claims.push(Claim { budget: hit.budget, subject, mode, limit, cost, ..Claim::default() });
    }

    fn subject(&mut self, per: Per, caller: Option<&dyn Caller>, hit: &Hit) -> u32 {
        let out = &mut self.plan.subjects;
        if let Some(caller) = caller {
            let parts = [
                (Part::User, per.intersects(Per::USER.with(Per::KEY)).then(|| caller.user())),
                (Part::Key, per.intersects(Per::KEY).then(|| caller.key()).flatten()),
                (Part::Org, per.intersects(Per::ORG).then(|| caller.org()).flatten()),
            ];
            for (part, value) in parts {
                value.inspect(|value| part.write(value.as_bytes(), out));
            }
        }
        if per.intersects(Per::ADDRESS) {
            write_address(self.matched.address, self.policy.ipv6_prefix, out);
        }
        if per.intersects(Per::ITEM) {
            Part::Item.write(self.matched.counted_item(hit).as_bytes(), out);
        }
        if per.intersects(Per::ENDPOINT) {
            Part::Endpoint.write(self.policy.matcher.endpoint(hit).as_bytes(), out);
        }
        self.plan.finish_subject()
    }
}
