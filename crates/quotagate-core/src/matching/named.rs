//! Meeting budgets by their names, beside those that a request matches or in their place.

use super::{Facts, Hit, Matched};
use crate::policy::Policy;
use crate::question::Question;

impl Policy {
    /// Like [`Self::classify`], with the budgets and the item that a question names.
    #[inline]
    pub fn classify_asked<'a>(&'a self, facts: &Facts<'a>, question: &Question<'a>) -> Matched<'a> {
        // With no reading to cover, the default budget stays out.
        let no_request = || Matched { address: facts.address, ..Matched::default() };
        let mut matched = if question.is_request { self.classify(facts) } else { no_request() };
        if let Some(item) = question.item {
            matched.items = [item.into()].into();
            matched.hits.to_mut().iter_mut().for_each(|hit| hit.item = Some(0));
        }
        if !question.budgets.is_empty() {
            if std::mem::take(&mut matched.exempt) {
                matched.hits.to_mut().clear();
                matched.readings = 0;
            }
            for &budget in question.budgets {
                if matched.hits.iter().all(|hit| hit.budget != budget) {
                    matched.hits.to_mut().push(Hit { item: Some(0), ..Hit::everywhere(budget) });
                }
            }
            matched.hits.to_mut().sort_by_key(|hit| hit.budget);
        }
        matched
    }
}
