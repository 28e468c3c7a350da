//! The paths under `/_quotagate/`, on which the policy has no say.

use quotagate_core::Policy;

use super::{Explanation, Question};

impl Question<'_> {
    /// The answer, if the gateway keeps the request for itself under its `own` rules.
    pub fn explain_own(&self, own: &Policy) -> Option<Explanation> {
        let mut answer = Question { roles: &[], ..*self }.explain(own).ok()?;
        answer.routes.pop()?;
        answer.near_misses.clear();
        let is_page = !["/_quotagate/usage", "/_quotagate/key"].contains(&answer.path.as_str());
        if is_page {
            answer.auth = "ignore";
            answer.summary = vec!["It is one of the gateway's pages, or else gets 404.".to_owned()];
        }
        for budget in &mut answer.budgets {
            budget.why = "It is built in, and counted on each node apart.".to_owned();
            if is_page {
                budget.signed_in.clone_from(&budget.anonymous);
            }
        }
        let itself = "The gateway answers /_quotagate/ itself: no budget or route of the policy applies, and \
                      the upstream never sees it.";
        answer.summary.insert(0, itself.to_owned());
        Some(answer)
    }
}
