//! Pages, and the links between them.

use axum::{
    http::{HeaderName, header::LINK},
    response::AppendHeaders,
};
use scrollgate_protocol::limits;
use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

use crate::{Code, Problem};

type Link = AppendHeaders<Option<(HeaderName, String)>>;

pub fn page_size(limit: Option<u64>) -> Result<usize, Problem> {
    match limit {
        None => Ok(limits::DEFAULT_PAGE_ITEMS),
        Some(0) => Err(Code::InvalidRequest.because("limit must be 1 or more")),
        Some(limit) => Ok(limit.min(limits::PAGE_ITEMS as u64) as usize),
    }
}

/// The link holds only a query, so it works behind any path prefix.
pub fn next_link(next: Option<impl Serialize>) -> Link {
    AppendHeaders(next.map(|query| {
        let query = serde_urlencoded::to_string(query).expect("parameters are flat");
        (LINK, format!(r#"<?{query}>; rel="next""#))
    }))
}

#[derive(Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ListParameters {
    /// From the last page's `Link`.
    pub cursor: Option<String>,
    /// The most items in a page: 1,000 by default, capped at 10,000.
    #[param(minimum = 1)]
    pub limit: Option<u64>,
}

impl ListParameters {
    /// One page of `items`, which must be sorted by `name`.
    pub fn page<T>(
        self,
        items: impl IntoIterator<Item = T>,
        name: impl Fn(&T) -> &str,
    ) -> Result<(Link, Vec<T>), Problem> {
        let mut rest = items.into_iter().filter(|item| Some(name(item)) > self.cursor.as_deref());
        let page: Vec<_> = rest.by_ref().take(page_size(self.limit)?).collect();
        let cursor = page.last().map(|last| name(last).to_owned());
        Ok((next_link(rest.next().map(|_| Self { cursor, limit: self.limit })), page))
    }
}
