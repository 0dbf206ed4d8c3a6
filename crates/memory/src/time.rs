//! Moments, as the database keeps them.

use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use rusqlite::types::{Assign, FromSql, FromSqlResult, ToSql, ValueRef};
use serde::Serialize;

/// Milliseconds since 1970. It displays as local time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Time(pub i64);

impl Time {
    pub(crate) fn now() -> Self {
        Self(Timestamp::now().as_millisecond())
    }

    pub(crate) fn plus(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span.as_millis().try_into().unwrap_or(i64::MAX)))
    }

    pub(crate) fn minus(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(span.as_millis().try_into().unwrap_or(i64::MAX)))
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let moment = Timestamp::from_millisecond(self.0).unwrap_or_default();
        moment.to_zoned(TimeZone::system()).strftime("%Y-%m-%d %H:%M").fmt(f)
    }
}

impl ToSql for Time {
    fn to_sql(&self, place: Assign) -> rusqlite::Result<()> {
        self.0.to_sql(place)
    }
}

impl FromSql for Time {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        value.as_i64().map(Self)
    }
}
