//! Tests of the PostgreSQL source and of `scrollgate init`, each with a server of its own. Expected
//! objects always come from the server's `to_jsonb`.

mod bad_rows;
mod connections;
pub mod fixture;
mod healing;
mod init;
mod restores;
mod routing;
mod transactions;
mod values;
