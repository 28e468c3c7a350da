//! What one request asks of which counters.

mod party;
mod planner;

pub use self::party::{Caller, Party};
use crate::subject::Subject;
use crate::time::Micros;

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
    /// The budget's position in [`Policy::budgets`](crate::Policy::budgets).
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
    /// The same for Redis or the database, where `stamp` is memory's. It is 0 if neither granted anything.
    pub store_stamp: Micros,
    /// Whether no live request stands behind it: see [`Plan::lease`].
    pub leased: bool,
    /// Whether a store that was asked for a refund did not hold all of the charge.
    pub refund_missed: bool,
}

impl Claim {
    /// The stamp of a refund that names no charge, and so undoes the newest.
    pub const NEWEST: Micros = Micros::MIN;

    /// The units left.
    #[inline]
    pub fn remaining(&self) -> u64 {
        self.capacity.saturating_sub(self.used)
    }

    /// Whether this claim can refuse a request.
    #[inline]
    pub fn can_refuse(&self) -> bool {
        matches!(self.mode, Mode::Enforce | Mode::Attempt)
    }

    #[inline]
    pub(crate) fn has_room(&self) -> bool {
        self.cost <= self.remaining()
    }

    /// Whether it would refuse the request if that came now.
    #[inline]
    pub fn blocks(&self) -> bool {
        self.can_refuse() && !self.has_room()
    }

    #[inline]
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
    #[inline]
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
    /// The distinct subjects, each after its length.
    subjects: Vec<u8>,
}

impl Plan {
    /// Each budget's claims. It has several when readings of the path disagree about its item.
    #[inline]
    pub fn claims_by_budget(&self) -> impl Iterator<Item = &[Claim]> + Clone {
        self.claims.chunk_by(|a, b| a.budget == b.budget)
    }

    /// Whose counter a claim is on.
    pub fn subject(&self, claim: &Claim) -> Subject<'_> {
        Subject(pieces(&self.subjects).nth(claim.subject as usize).unwrap_or_default())
    }

    /// Says that whoever asks may never be heard from again. Its `concurrent` slots then lapse after
    /// their window unless they are given back, and it always gets a receipt.
    pub fn lease(&mut self) {
        self.claims.iter_mut().for_each(|claim| claim.leased = true);
    }

    #[inline(always)]
    pub(crate) fn split(&mut self) -> (&mut [Claim], impl Iterator<Item = &[u8]>) {
        (&mut self.claims, pieces(&self.subjects))
    }

    /// Adds the subject that `write` makes, unless it is there already, and returns its position.
    #[inline(always)]
    fn add_subject(&mut self, write: impl FnOnce(&mut Vec<u8>)) -> u32 {
        let start = self.subjects.len();
        self.subjects.extend_from_slice(&[0; 2]);
        write(&mut self.subjects);
        let (known, added) = self.subjects.split_at_mut(start);
        let (length, subject) = added.split_at_mut(2);
        length.copy_from_slice(&(subject.len() as u16).to_le_bytes());
        let position = pieces(known).take_while(|other| *other != subject).count();
        if pieces(known).nth(position).is_some() {
            self.subjects.truncate(start);
        }
        position as u32
    }

    /// A plan with no claims yet, whose claims will all be on one subject.
    pub(crate) fn for_subject(subject: Subject) -> Self {
        let mut plan = Self::default();
        plan.add_subject(|out| out.extend_from_slice(subject.0));
        plan
    }

    #[inline(always)]
    fn with_room(claims: usize) -> Self {
        Self { claims: Vec::with_capacity(claims), subjects: Vec::with_capacity(64) }
    }
}

#[inline(always)]
fn pieces(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (length, rest) = bytes.split_first_chunk()?;
        let piece;
        (piece, bytes) = rest.split_at_checked(u16::from_le_bytes(*length).into())?;
        Some(piece)
    })
}
