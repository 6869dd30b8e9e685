package dev.shrinkship;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.List;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.atomic.AtomicLong;
import org.junit.jupiter.api.Test;

class FromJavaTest extends AppTest {
    @Test
    void anAppInJavaOpensUpdatesRunsAndCloses() {
        shipUsual();
        BundledRelease bundled = BundledRelease.inFolder(bundle(1));
        shipUsual();
        BridgeOptions options = new BridgeOptions(true, 100.0, false, 20, new ProfileOverrides("sm8550", 4096));
        Bridge bridge = Bridge.open(getConfig(), getCache().getParentFile(), options);

        try (Model model = bridge.model(getName(), bundled)) {
            assertTrue(model.isReady(), model.getReason());
            assertEquals(UpdateStatus.DEFERRED, model.update(bytes -> false).getStatus());

            AtomicLong left = new AtomicLong(-1);
            AtomicBoolean stopped = new AtomicBoolean();
            UpdateResult result = model.update(null, (done, total) -> left.set(total - done), stopped::get);
            assertEquals(UpdateStatus.PENDING, result.getStatus());
            assertTrue(result.isPatched());
            assertEquals(0, left.get());
            assertTrue(model.reload());
            assertEquals(2, model.getRelease());
            assertEquals(UpdateStatus.CURRENT, model.update().getStatus());

            TensorSpec input = model.getContract().getInputs().get(0);
            assertEquals(List.of(1, 64), input.getShape());
            assertEquals(10, model.run(Tensor.of(new float[64], 1, 64)).get(0).toFloatArray().length);
            assertThrows(InputException.class, () -> model.run(Tensor.of(new long[64], 1, 64)));
            model.recordOutcome("accepted");
            assertTrue(model.getAssets().get("labels.txt").isFile());
            assertNull(model.getThreshold());
        }
    }
}
