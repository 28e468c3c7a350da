//! Lists that come a page at a time.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{Error, Result};

const DEFAULT_SIZE: u32 = 50;
const MAX_SIZE: u32 = 1000;

/// Which page of a list to get.
#[derive(Clone, Debug, Default, Deserialize, Serialize, ToSchema, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// The `next` of the page before; absent for the first page.
    pub cursor: Option<String>,
    /// The most items to return, from 1 to 1000; 50 if absent.
    pub limit: Option<u32>,
}

/// One page of a list.
#[derive(Clone, Debug, Deserialize, Serialize, ToSchema)]
pub struct Page<T> {
    /// The items.
    pub items: Vec<T>,
    /// The cursor of the next page, if there is one.
    pub next: Option<String>,
}

impl Paging {
    /// How many items to look for: one more than the page holds, to learn whether another follows.
    pub(crate) fn wanted(&self) -> Result<usize> {
        match self.limit.unwrap_or(DEFAULT_SIZE) {
            size @ 1..=MAX_SIZE => Ok(size as usize + 1),
            _ => Err(Error::invalid("limit", format!("must be from 1 to {MAX_SIZE}"))),
        }
    }

    pub(crate) fn position<T>(&self, parse: impl FnOnce(&str) -> Option<T>) -> Result<Option<T>> {
        let unreadable = || Error::invalid("cursor", "must be the `next` of an earlier page");
        self.cursor.as_deref().map(|cursor| parse(cursor).ok_or_else(unreadable)).transpose()
    }
}

impl<T> Page<T> {
    /// Makes a page of at most [`Paging::wanted`] items, each with its position.
    pub(crate) fn of<P: ToString>(mut found: Vec<(P, T)>, wanted: usize) -> Self {
        let mut next = None;
        if found.len() == wanted {
            found.pop();
            next = found.last().map(|(position, _)| position.to_string());
        }
        Self { items: found.into_iter().map(|(_, item)| item).collect(), next }
    }
}
