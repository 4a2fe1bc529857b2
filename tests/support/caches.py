"""A layer that updates its buffer in each way that is written in place, or must not be."""

from isolayer import Buffer, Layer, Trainable, buffer, child, init, ops, shaped, trainable


class Store(Layer):
    rows: Buffer = buffer("2 6 3", default=init.normal(1.0))
    scale: Trainable = trainable("3", default=init.normal(1.0))

    def _write(self, x, at):
        self.rows.assign(ops.dynamic_update_slice(self.rows, x, at, axis=1))

    @shaped("2 time 3", "int[]")
    def forward(self, x, at):
        rows = ops.dynamic_update_slice(self.rows, x, at, axis=1)
        y = (rows * self.scale).sum(1)
        self.rows.assign(rows)
        return y

    @shaped("2 time 3", "int[]")
    def write_then_read(self, x, at):
        self._write(x, at)
        return self.rows * x.sum()

    @shaped("2 time 3", "int[]")
    def read_then_write(self, x, at):
        before = self.rows * x.sum()
        self._write(x, at)
        return before

    @shaped("2 time 3", "int[]")
    def give_old(self, x, at):
        old = self.rows[:, 1:4]
        self._write(x, at)
        return old

    @shaped("2 time 3", "int[]")
    def give_new(self, x, at):
        rows = ops.copy(self.rows)
        rows[1:, at : at + x.shape[1], :2] = x[:1, :, 1:]
        self.rows.assign(rows)
        return rows

    @shaped("2 time 3", "int[]")
    def shift(self, x, at):
        rows = ops.copy(self.rows)
        rows[:, 1:] = self.rows[:, :-1]
        rows[:, 0] = x.sum(1)
        self.rows.assign(rows)
        return rows * x.sum()

    @shaped("2 time 3", "int[]")
    def scatter(self, x, at):
        rows = ops.copy(self.rows)
        rows[:, at + ops.arange(x.shape[1]) // 2 * 2] = x
        self.rows.assign(rows)
        return rows * rows

    @shaped("2 time 3", "int[]")
    def read_between(self, x, at):
        rows = ops.dynamic_update_slice(self.rows, x, at, axis=1)
        y = rows * rows + self.total()
        self.rows.assign(rows)
        return y

    @shaped("2 time 3", "int[]")
    def undo(self, x, at):
        old = self.rows
        self._write(x, at)
        self.rows.assign(ops.dynamic_update_slice(old, 2 * x, at + 1, axis=1))
        return x

    @shaped("2 time 3", "int[]")
    def write_twice(self, x, at):
        rows = ops.dynamic_update_slice(self.rows, x, at, axis=1)
        self.rows.assign(rows)
        self._write(-x, at + 1)
        return rows * self.rows

    @shaped("2 time 3", "int[]")
    def give_unchanged(self, x, at):
        self._write(x, at)
        return self.rows**1 * ops.ones(3)

    @shaped()
    def total(self):
        return self.rows.sum()


class Holder(Layer):
    @child
    def store(self):
        return Store()

    @shaped("2 time 3", "int[]")
    def forward(self, x, at):
        old = self.store.rows[0]
        return self.store(x, at).sum() * old * self.store.rows[1]


METHODS = [
    *("forward", "write_then_read", "read_then_write", "give_old", "give_new"),
    *("shift", "scatter", "read_between", "undo", "write_twice", "give_unchanged"),
]
