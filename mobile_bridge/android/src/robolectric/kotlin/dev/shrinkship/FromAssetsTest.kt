package dev.shrinkship

import android.content.res.AssetManager
import dev.shrinkship.rules.State
import org.json.JSONObject
import org.junit.Test
import org.junit.runner.RunWith
import org.robolectric.RobolectricTestRunner
import org.robolectric.RuntimeEnvironment
import org.robolectric.annotation.Config
import java.io.File
import java.util.zip.ZipEntry
import java.util.zip.ZipOutputStream
import kotlin.test.assertContains
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith

@RunWith(RobolectricTestRunner::class)
@Config(sdk = [24, 34], manifest = Config.NONE)
class FromAssetsTest {
    @Test
    fun `an app opens from its APK's assets, and keeps its cache out of backups`() {
        val app = RuntimeEnvironment.getApplication()
        assertFailsWith<InputException> { Bridge.open(app) }
        assertFailsWith<InputException> { BundledRelease.inAssets(app, "models/digits") }

        val cases = File(System.getProperty("shrinkship.repository"), "mobile_bridge/conformance/manifests.json")
        val given = JSONObject(cases.readText()).getJSONObject("common")
        val contracts = """{"digits": "${given["contract"]}"}"""
        val assets = mapOf(
            "device.json" to """{"server": "", "app_key": "", "trusted_keys": [], "contracts": $contracts}""",
            "models/digits/manifest.json" to "${given["envelope"]}",
            "models/digits/${"1".repeat(64)}" to "the variant",
        )
        val apk = File(app.cacheDir, "assets.apk")
        ZipOutputStream(apk.outputStream()).use { zip ->
            for ((name, text) in assets) zip.apply { putNextEntry(ZipEntry("assets/$name")) }.write(text.toByteArray())
        }
        AssetManager::class.java.getMethod("addAssetPath", String::class.java).invoke(app.assets, apk.path)

        Bridge.open(app).model("digits", BundledRelease.inAssets(app, "models/digits/")).use { model ->
            assertContains(model.reason, "2 needs executorch, which the device lacks; executorch cannot start")
            model.acceptSpace("new")
        }
        val state = readJson(File(app.noBackupFilesDir, "shrinkship/digits/state.json"), ::State)
        assertEquals("new", state?.acceptedSpace)
    }
}
