//! The request for a collection's JSON Schema.

use crate::{
    Error, Feed,
    backoff::Backoff,
    response::{refusal, with_timeout},
};

impl Feed {
    /// Returns the text of the JSON Schema of the collection's objects, or `None` if it has no schema.
    /// For an account, call this on each [`sibling`](Self::sibling).
    pub async fn schema(&self) -> Result<Option<String>, Error> {
        let mut backoff = Backoff::new(self.retry_for);
        loop {
            match self.fetch_schema().await {
                Ok(schema) => return Ok(schema),
                Err(error) => backoff.wait(error).await?,
            }
        }
    }

    async fn fetch_schema(&self) -> Result<Option<String>, Error> {
        let request = self.authorize(self.http.get(self.url_of("schema")));
        let response = with_timeout(self.idle_timeout, request.send()).await?;
        match response.status().as_u16() {
            200 => with_timeout(self.idle_timeout, response.text()).await.map(Some),
            404 => Ok(None),
            _ => Err(refusal(self, response).await),
        }
    }
}
